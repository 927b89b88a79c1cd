"""The learning experiments. Each arm is the commands that a person would type after `python`, or `patch`.

$seed is the seed, $run is the run's folder, and $start is the folder that `setup` fills for that seed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

SCRIPTS = ("grpo", "rloo", "ppo", "gpo")
REWARD, KL = "eval/reward/mean", "eval/reply_kl"


@dataclass(frozen=True)
class Experiment:
    arms: dict[str, list[str]]
    metrics: dict[str, str]  # with their labels; a rerun is judged by the first
    seeds: range = range(1)  # where there are several, they start at 10 or 30, since settings were chosen on lower ones
    setup: Sequence[str] = ()
    also_kept: tuple[str, ...] = ("reward/mean", "entropy", "eval/reward/stderr")  # stored, but not shown
    more_seeds: dict[str, range] = field(default_factory=dict)  # for arms that have more than the others

    def seeds_of(self, arm: str) -> range:
        return self.more_seeds.get(arm, self.seeds)


def arm(name: str, task: str, groups: str, training: str, evaluation: str) -> list[str]:
    """Train with a script or with `trl-SCRIPT`, and score the exports. The other arguments are flags."""
    score = f"-m benchmark.evaluate {task} {evaluation} --eval-prompts None --seed $seed --output-dir $run"
    training += " --eval-prompts 1 --seed $seed"  # `score` replaces a script's own evaluation
    if name == "gpo":  # on the same prompts and as many completions as the others get, all from the starting model
        # This run only samples. --mask-truncated spares it most backward passes.
        saving = (
            "--learning-rate 0 --kl-coef 0 --mask-truncated --export-every 0 --save-rollouts --output-dir $run/samples"
        )
        model = re.findall(r"--model \S+", task)[0]
        offline = f"gpo.py {model} --dataset $run/samples/rollouts.jsonl {training} --output-dir $run"
        return [f"grpo.py {task} {groups} {training} {saving}", offline, score]
    if name == "trl-ppo":
        training += " --max-grad-norm 0"  # TRL's PPO cannot clip the gradient
    program = f"-m benchmark.trl_peer --script {name[4:]}" if name.startswith("trl-") else f"{name}.py"
    return [f"{program} {task} {groups} {training} --output-dir $run", score]


def parity(name: str, rate: str) -> list[str]:
    """Every arm makes 80 updates, and uses each completion twice. Its other settings are the script's defaults."""
    commands = arm(
        name,
        "--model $start --dataset $start/train.jsonl --reward examples/parity.py:last_word --max-new-tokens 20",
        "--group-size 8" if name == "gpo" else "--group-size 8 --epochs 2",
        f"--steps 40 --export-every 8 --prompts-per-step 16 --learning-rate {rate}",
        "--eval-dataset $start/test.jsonl --eval-samples 4 --also-greedy --reference $start",
    )
    if name == "gpo":  # its step is one update
        commands[1] = commands[1].replace("--steps 40 --export-every 8", "--steps 80 --export-every 16")
    return commands


GYM_MODEL = "--model $start/sft/model --system-prompt Solve."
GYM_UNTRAINED = "--model HuggingFaceTB/SmolLM2-135M-Instruct --system-prompt Solve."
GYM_REWARD = "--reward examples/gym.py:exact examples/gym.py:constant --reward-weights 1 0 --max-new-tokens 20"
GYM_TASK = f"{GYM_MODEL} --dataset $start/train.jsonl {GYM_REWARD}"
GYM_TESTS = "--eval-dataset $start/test.jsonl $start/harder.jsonl --eval-greedy"
FINE_TUNING = "gpo.py --loss-type sft --system-prompt Solve. --steps 8 --learning-rate 1e-4 --seed $seed"


def gym_setup(task: str) -> list[str]:
    fine_tuning = f"{FINE_TUNING} --dataset $start/demonstrations.jsonl --output-dir $start/sft"
    return [f"-m examples.gym $start --task {task} --seed $seed", fine_tuning]


def gym(
    name: str, rate: str, steps: int = 80, every: int = 20, tests: str = GYM_TESTS, decay: str = "linear"
) -> list[str]:
    """Every arm makes one update from each 8 prompts x 8 completions, and has no KL term."""
    training = f"--steps {steps} --learning-rate {rate} --lr-schedule {decay} --kl-coef 0"
    if name in ("grpo", "rloo", "ppo"):  # a greedy score is the same from any program, so these need no exports
        return alone(f"{name}.py {GYM_TASK} {training} --epochs 1 {tests} --eval-every {every}")
    score = f"-m benchmark.evaluate {GYM_TASK} {tests} --eval-prompts None --seed $seed --output-dir $run"
    training += f" --export-every {every}"
    if name == "trl-grpo":
        return [*alone(f"-m benchmark.trl_peer --script grpo {GYM_TASK} {training} --micro-batch 4"), score]
    if name == "sft":  # on the gold answers of the training prompts
        return [*alone(f"gpo.py --loss-type sft {GYM_MODEL} --dataset $start/train.jsonl {training}"), score]
    samples = f"--eval-dataset $start/train.jsonl --eval-prompts {8 * steps} --eval-samples 8 --save-rollouts"
    return [
        f"grpo.py --steps 0 {GYM_MODEL} {GYM_REWARD} {samples} --seed $seed --output-dir $run/samples",
        *alone(f"gpo.py {GYM_MODEL} --dataset $run/samples/eval_rollouts.jsonl {training}"),
        score,
    ]


def gym_report(model: str) -> list[str]:
    """The shares of prompts that are always solved, never solved and mixed."""
    tests = "--eval-dataset $start/test.jsonl --eval-prompts 32 --eval-samples 8"
    return alone(f"grpo.py --steps 0 {model} {GYM_REWARD} {tests}")


def screen(task: str) -> list[str]:
    """A short run from a task's own start, scored with several samples."""
    tests = "--eval-dataset $start/test.jsonl --eval-prompts 100 --eval-samples 8 --also-greedy"
    training = "--steps 30 --learning-rate 3e-5 --lr-schedule linear"
    commands = [*alone(f"grpo.py {GYM_TASK} {training}"), *alone(f"-m benchmark.evaluate {GYM_TASK} {tests}")]
    return [command.replace("$start", "$run/start") for command in (*gym_setup(task), *commands)]


def countdown() -> list[str]:
    rewards = "countdown examples/countdown.py:always_add examples/countdown.py:only_adds --reward-weights 1 0 0"
    task = f"{GYM_MODEL} --dataset $start/train.jsonl --reward {rewards} --max-new-tokens 14"
    training = "--steps 40 --group-size 16 --learning-rate 3e-5 --eval-dataset $start/test.jsonl --eval-every 0"
    return alone(f"grpo.py {task} {training}")


BETA, START_SAMPLES = 0.1, 64  # the KL weight, and the samples for each prompt and seed that give the optimum
FRONTIER_MODEL = "distilbert/distilgpt2"
FRONTIER_TASK = (
    f"--model {FRONTIER_MODEL} --dataset sentiment --reward examples/sentiment.py:positive --max-new-tokens 12"
)
DPO = "patch --output $run.py gpo.py examples/recipes/dpo.diff"


def frontier(program: str, flags: str, steps: int = 32, offline: bool = False) -> list[str]:
    """Train on `steps` x 64 completions, and score the result. An offline program gets them from the starting model."""
    sizes = f"--steps {steps} --prompts-per-step 8 --eval-prompts 1"
    training = f"{sizes} --lora-rank 4 --lr-schedule linear --export-every {steps} {flags}"
    scoring = f"--reference {FRONTIER_MODEL} --eval-prompts None --eval-samples 8"
    score = alone(f"-m benchmark.evaluate {FRONTIER_TASK} {scoring}")
    if not offline:
        return [*alone(f"{program} {FRONTIER_TASK} --group-size 8 --epochs 1 --kl-coef {BETA} {training}"), *score]
    # This run only samples. --mask-truncated spares it most backward passes.
    saving = "--lora-rank 4 --learning-rate 0 --mask-truncated --save-rollouts --seed $seed --output-dir $run/samples"
    return [
        f"grpo.py {FRONTIER_TASK} --group-size 8 {sizes} {saving}",
        *alone(f"{program} --model {FRONTIER_MODEL} --dataset $run/samples/rollouts.jsonl {training}"),
        *score,
    ]


def frontier_arm(name: str, rate: str, steps: int = 32) -> list[str]:
    if name == "dpo":
        return [DPO, *frontier("$run.py", f"--beta {BETA} --learning-rate {rate}", steps, offline=True)]
    program = "-m benchmark.trl_peer --script rloo --pass-positions" if name == "trl-rloo" else f"{name}.py"
    return frontier(program, f"--learning-rate {rate}", steps)


def alone(command: str) -> list[str]:
    return [f"{command} --seed $seed --output-dir $run"]


def anywhere(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Whether the right number occurs at all, even among the reasoning steps."""
    return [float(gold in re.findall(r"\d+", reply)) for reply, gold in zip(completions, answer, strict=True)]


PRETRAIN = "-m examples.parity $start --seed $seed"
# For each script, the rate of `parity-rates` whose worst seed ends highest. TRL's trainers get the same.
PARITY_RATES = {"grpo": "5e-4", "rloo": "2e-4", "ppo": "3e-4", "gpo": "5e-4"}
PARITY = {name: parity(name, rate) for name, rate in PARITY_RATES.items()}
PARITY |= {f"trl-{name}": parity(f"trl-{name}", PARITY_RATES[name]) for name in ("grpo", "rloo", "ppo")}
PARITY["control"] = ["-m examples.parity $run/models/step-000040 --seed $seed --steps 1200", PARITY["grpo"][-1]]
PARITY["gpo-by-length"] = [command.replace("gpo.py", "gpo.py --divide-by-length") for command in PARITY["gpo"]]
PARITY["ppo-as-trl"] = [command.replace("ppo.py", "ppo.py --max-grad-norm 0") for command in PARITY["ppo"]]
PARITY_METRICS = {REWARD: "Sampled accuracy", "eval/greedy_reward": "Greedy accuracy"}
GYM_TASKS = ("word_sequence_reversal", "word_sorting", "spell_backward", "chain_sum")
# For each script, the rate of `gym-rates` that ends highest. PPO ties at 1e-5.
GYM_RATES = {"grpo": "3e-5", "rloo": "3e-5", "ppo": "3e-5", "gpo": "1e-5"}
# For each method, the rate of `frontier-rates` whose objective ends highest. For RLOO, 3e-3 is 0.01 higher: a tie.
FRONTIER_RATES = {"rloo": "1e-3", "ppo": "1e-3", "grpo": "1e-3", "dpo": "1e-3"}
FRONTIER_METRICS = {REWARD: "Reward", KL: "KL per completion"}
UNTRAINED = "grpo.py --steps 0 --max-new-tokens 128 --reward answer benchmark/lab/experiments.py:anywhere"
ENCODER_DECODER = """ppo.py --model google/flan-t5-small --dataset sentiment --prompt 'Continue the review: {prompt} '
    --steps 20 --group-size 4 --learning-rate 1e-4"""
IMAGES = """grpo.py --model HuggingFaceTB/SmolVLM-256M-Instruct --processor-options '{"do_image_splitting": false}'
    --dataset $start/train.jsonl --eval-dataset $start/test.jsonl --eval-prompts 50 --reward finished_answer
    --max-new-tokens 4 --steps 10 --prompts-per-step 4 --group-size 6"""
TEACHER = """grpo.py --teacher HuggingFaceTB/SmolLM2-360M-Instruct --reward none --steps 20 --group-size 4
    --eval-prompts 100"""

EXPERIMENTS = {
    "parity": Experiment(
        PARITY,
        PARITY_METRICS
        | {
            "eval/length/mean": "Tokens in a completion",
            "eval/entropy": "Entropy per token",
            KL: "KL per completion",
        },
        seeds=range(30, 40),
        setup=[PRETRAIN],
    ),
    "parity-rates": Experiment(
        {f"{name}-{rate}": parity(name, rate) for name in SCRIPTS for rate in ("2e-4", "3e-4", "5e-4")},
        PARITY_METRICS,
        seeds=range(4, 10),
        setup=[PRETRAIN],
    ),
    "gym": Experiment(
        {"untrained": alone(f"grpo.py --steps 0 {GYM_UNTRAINED} {GYM_REWARD} {GYM_TESTS}")}
        | {name: gym(name, rate) for name, rate in GYM_RATES.items()}
        | {"sft": gym("sft", GYM_RATES["grpo"], steps=140, every=35)}
        # TRL takes a minute for a step. With a constant rate, each of its exports is also the end of a shorter run.
        | {f"{name}-short": gym(name, GYM_RATES["grpo"], 9, 3, decay="constant") for name in ("grpo", "trl-grpo")},
        {"eval/test/reward/exact/mean": "Held out", "eval/harder/reward/exact/mean": "Harder", "minutes": "Minutes"},
        seeds=range(10, 13),
        setup=gym_setup(GYM_TASKS[0]),
        also_kept=("eval/test/reward/constant/mean", "eval/harder/reward/constant/mean", "eval/test/reward/stderr"),
        more_seeds={"grpo": range(10, 15)},
    ),
    "gym-screen": Experiment(
        {task: screen(task) for task in GYM_TASKS},
        {REWARD: "Sampled accuracy", "eval/greedy_reward": "Greedy accuracy", "eval/mixed": "Mixed prompts"}
        | {"eval/reward/constant/mean": "Best constant answer"},
    ),
    "gym-rates": Experiment(
        {
            f"{name}-{rate}": gym(name, rate, 24, 0, "--eval-dataset $start/test.jsonl --eval-greedy")
            for name in SCRIPTS
            for rate in ("1e-5", "3e-5", "1e-4")
        },
        {REWARD: "Greedy accuracy"},
        setup=gym_setup(GYM_TASKS[0]),
    ),
    "countdown": Experiment(
        {"grpo": countdown()},
        {REWARD: "Sampled accuracy", "eval/reward/always_add/mean": "Always adding"}
        | {"eval/reward/only_adds/mean": "Completions that only add", "constant_groups": "Constant groups"},
        setup=[
            "-m examples.countdown $start --seed $seed",
            f"{FINE_TUNING} --dataset $start/demonstrations.jsonl --output-dir $start/sft",
        ],
    ),
    "frontier": Experiment(
        {"start": alone(f"grpo.py --steps 0 {FRONTIER_TASK} --eval-samples {START_SAMPLES} --save-rollouts")}
        | {
            name: frontier_arm(name, FRONTIER_RATES[name.removeprefix("trl-")])
            for name in (*FRONTIER_RATES, "trl-rloo")
        },
        FRONTIER_METRICS,
        seeds=range(10, 13),
        also_kept=("reward/mean", "eval/reward/stderr", "success_rate"),
    ),
    "frontier-rates": Experiment(
        {f"{name}-{rate}": frontier_arm(name, rate, 20) for name in FRONTIER_RATES for rate in ("1e-3", "3e-3")},
        FRONTIER_METRICS,
    ),
    "defaults": Experiment(
        {name: alone(f"{name}.py") for name in SCRIPTS}, {REWARD: "Reward", "eval/truncated": "Truncated"}
    ),
    "untrained": Experiment(
        {"sampled": alone(UNTRAINED), "greedy": alone(f"{UNTRAINED} --eval-greedy")},
        {"eval/reward/answer/mean": "`answer`", "eval/reward/anywhere/mean": "Anywhere", "eval/truncated": "Truncated"},
    ),
    "encoder-decoder": Experiment({"ppo": alone(ENCODER_DECODER)}, {REWARD: "Positive probability"}),
    "images": Experiment({"grpo": alone(IMAGES)}, {REWARD: "Accuracy"}, setup=["examples/pictures.py $start"]),
    "teacher": Experiment({"grpo": alone(TEACHER)}, {"eval/teacher_kl": "KL to the teacher, per token"}),
}
