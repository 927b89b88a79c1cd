"""Samples that are k steps old need a correction. The clipped ratio helps, and a separate importance weight helps more.

The task is that of `critic`: four prompts, each with a secret word of four letters, and a quarter for each right one.
"""

from pathlib import Path

from torch import Tensor

from benchmark.claims.critic import TOY
from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, mean
from benchmark.lib.recipes import write_recipe

AGES = (8, 32)
TRAINING = f"$start/stale.py {TOY.flags} --steps 80 --prompts-per-step 4 --export-every 10 --learning-rate 3e-3"
CORRECTIONS = {
    "none": ("No correction", ""),
    "ratio": ("Ratio", "--ratio-to-sampler --clip-low 1 --clip-high 1000"),
    "clipped": ("Clipped ratio", "--ratio-to-sampler"),
    "weight": ("Importance weight", "--tis-cap 2"),
}
ARMS = {"fresh": f"{TRAINING} --staleness 0"}
ARMS |= {f"{name}-{k}": f"{TRAINING} --staleness {k} {flags}" for k in AGES for name, (_, flags) in CORRECTIONS.items()}


def prepare(start: Path) -> None:
    write_recipe("stale-rollouts", start / "stale.py")


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    pairs = {
        "Mean reward over the run: fresh samples minus k = 32 with no correction": ("fresh", "none-32"),
        "At k = 32, the clipped ratio minus no correction": ("clipped-32", "none-32"),
        "At k = 32, the importance weight minus the clipped ratio": ("weight-32", "clipped-32"),
        "At k = 32, the importance weight minus no correction": ("weight-32", "none-32"),
    }
    reward = {arm: runs.average(arm, "reward") for arm in ARMS}
    return [Test(what, reward[one] - reward[other], "above", 0.02) for what, (one, other) in pairs.items()]


def panels(runs: Runs) -> list[Panel]:
    shown = []
    for k in AGES:
        lines = [runs.line(f"{name}-{k}", label, colour=i) for i, (name, (label, _)) in enumerate(CORRECTIONS.items())]
        lines.append(runs.line("fresh", "Fresh samples", "--", "black"))
        shown.append(Panel(lines, "reward", "Reward", title=f"Samples are {k} steps old"))
    return shown


CLAIM = Claim(
    number=11,
    says="Stale samples need a correction: the clipped ratio helps, and an importance weight helps more",
    advice="None: these runs are too short to rank the corrections",
    toy=TOY,
    prepare=prepare,
    arms=ARMS,
    measure=measure,
    metrics={"reward": "Reward"},
    tests=tests,
    panels=panels,
)
