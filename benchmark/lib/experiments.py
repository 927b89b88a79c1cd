"""The learning experiments. Each arm is the commands that a person would type after `python`.

$seed is the seed, $run is the run's folder, and $start is the folder that `setup` fills for that seed.
"""

import re
from dataclasses import dataclass
from typing import Any

SCRIPTS = ("grpo", "rloo", "ppo", "gpo")
REWARD = "eval/reward/mean"


@dataclass(frozen=True)
class Experiment:
    arms: dict[str, list[str]]
    metrics: dict[str, str]  # with their labels; a rerun is judged by the first
    seeds: range = range(1)  # where there are several, they start at 10 or 30, since settings were chosen on lower ones
    setup: str = ""
    also_against: str = ""  # a second x axis for the first metric
    also_kept: tuple[str, ...] = ("reward/mean", "entropy", "eval/reward/stderr")  # stored, but not shown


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


def sentiment(name: str, more: str = "") -> list[str]:
    # GRPO and GPO divide their rewards by the std, so they need a larger KL weight for a like pull.
    kl_coef = 0.1 if name in ("grpo", "gpo") else 0.04
    return arm(
        name,
        "--model distilbert/distilgpt2 --dataset sentiment",
        f"--group-size 4 {more}",
        f"--steps 12 --prompts-per-step 8 --learning-rate 5e-5 --kl-coef {kl_coef} --export-every 4",
        "--reference distilbert/distilgpt2 --judge openai-community/gpt2",
    )


def arithmetic(name: str, rate: str, export_every: int = 3) -> list[str]:
    return arm(
        name,
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic",
        "--group-size 8 --micro-batch 16" if name == "trl-grpo" else "--group-size 8",
        f"--steps 9 --prompts-per-step 8 --learning-rate {rate} --kl-coef 0 --export-every {export_every}",
        "",
    )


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
# For each script, the rate of `arithmetic-rates` that ends highest.
ARITHMETIC_RATES = {"grpo": "3e-5", "rloo": "1e-5", "ppo": "1e-5", "gpo": "1e-5"}
UNTRAINED = "grpo.py --steps 0 --max-new-tokens 128 --reward answer benchmark/lib/experiments.py:anywhere"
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
            "eval/reply_kl": "KL per completion",
        },
        seeds=range(30, 40),
        setup=PRETRAIN,
    ),
    "parity-rates": Experiment(
        {f"{name}-{rate}": parity(name, rate) for name in SCRIPTS for rate in ("2e-4", "3e-4", "5e-4")},
        PARITY_METRICS,
        seeds=range(4, 10),
        setup=PRETRAIN,
    ),
    "sentiment": Experiment(
        {name: sentiment(name) for name in (*SCRIPTS, "trl-rloo", "trl-ppo")}
        | {"trl-rloo-corrected": sentiment("trl-rloo", "--pass-positions")},
        {REWARD: "Positive probability", "eval/reply_kl": "KL per completion"}
        | {"eval/perplexity": "GPT-2's perplexity", "eval/distinct_pairs": "Distinct word pairs"},
        seeds=range(10, 13),
        also_against="eval/reply_kl",
    ),
    "arithmetic": Experiment(
        {name: arithmetic(name, ARITHMETIC_RATES[name.removeprefix("trl-")]) for name in (*SCRIPTS, "trl-grpo")},
        {REWARD: "Accuracy", "eval/length/mean": "Tokens in a completion"},
        seeds=range(10, 13),
    ),
    "arithmetic-rates": Experiment(
        {f"{name}-{rate}": arithmetic(name, rate, 0) for name in SCRIPTS for rate in ("1e-5", "3e-5", "1e-4")},
        {REWARD: "Accuracy"},
    ),
    "defaults": Experiment(
        {name: alone(f"{name}.py") for name in SCRIPTS}, {REWARD: "Reward", "eval/truncated": "Truncated"}
    ),
    "untrained": Experiment(
        {"sampled": alone(UNTRAINED), "greedy": alone(f"{UNTRAINED} --eval-greedy")},
        {"eval/reward/answer/mean": "`answer`", "eval/reward/anywhere/mean": "Anywhere", "eval/truncated": "Truncated"},
    ),
    "encoder-decoder": Experiment({"ppo": alone(ENCODER_DECODER)}, {REWARD: "Positive probability"}),
    "images": Experiment({"grpo": alone(IMAGES)}, {REWARD: "Accuracy"}, setup="examples/pictures.py $start"),
    "teacher": Experiment({"grpo": alone(TEACHER)}, {"eval/teacher_kl": "KL to the teacher, per token"}),
}
