"""A teacher's log-probabilities on the student's own samples teach faster than a reward, or than the teacher's samples.

The task is that of `offline`: a secret word of six letters for each of three prompts, with a sixth for each letter
before the first mistake. The teacher is a model of the student's size, fitted to the optimum under a weak KL penalty.
"""

from pathlib import Path

from torch import Tensor

from benchmark.claims.offline import TOY
from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, mean
from benchmark.lib.files import write_jsonl

STEPS, PROMPTS, GROUP = 80, 3, 8
COMMON = f"--steps {STEPS} --prompts-per-step {PROMPTS} --export-every 8"
ARMS = {  # each with the best of three learning rates
    "teacher": f"grpo.py {TOY.flags} {COMMON} --teacher $start/teacher --reward none --learning-rate 1e-2",
    "grpo": f"grpo.py {TOY.flags} {COMMON} --learning-rate 1e-2",
    "sft": f"gpo.py --loss-type sft --model $start --dataset $start/samples.jsonl {COMMON} --learning-rate 1e-2",
}
LABELS = {"teacher": "On-policy distillation", "grpo": "GRPO", "sft": "Fine-tuning on the teacher's samples"}


def prepare(start: Path) -> None:
    exact = Exact(TOY, start)
    teacher = exact.fit(exact.optimum(0.06).exp(), start / "teacher", steps=1000).exp()
    rows = [exact.group(row, teacher[row].multinomial(GROUP, True).tolist()) for row in [*range(PROMPTS)] * STEPS]
    write_jsonl(start / "samples.jsonl", [row | {"rewards": [1] * GROUP} for row in rows])  # so all are imitated


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    area = {arm: runs.average(arm, "reward") for arm in ARMS}
    return [
        Test(
            "Mean reward over the run, on-policy distillation minus GRPO", area["teacher"] - area["grpo"], "above", 0.05
        ),
        Test("The same, minus fine-tuning on the teacher's samples", area["teacher"] - area["sft"], "above", 0.05),
    ]


def panels(runs: Runs) -> list[Panel]:
    lines = [runs.line(arm, label, colour=0 if arm == "teacher" else None) for arm, label in LABELS.items()]
    return [Panel(lines, "reward", "Reward", ("step", f"Steps, of {PROMPTS * GROUP} samples each"))]


CLAIM = Claim(
    number=15,
    says="On-policy distillation needs fewer samples than a reward, or than the teacher's samples",
    advice="If you have a good teacher, learn from it instead of a reward alone",
    toy=TOY,
    prepare=prepare,
    arms=ARMS,
    measure=measure,
    metrics={"reward": "Reward"},
    tests=tests,
    panels=panels,
)
