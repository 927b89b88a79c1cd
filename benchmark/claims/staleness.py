"""Samples that are k steps old need a correction. The clipped ratio helps, and a separate importance weight helps more.

The task is that of `critic`: four prompts, each with a secret word of four letters, and a quarter for each right one.
"""

from pathlib import Path

from torch import Tensor

from benchmark.claims.critic import TOY
from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, mean
from benchmark.lab.recipes import write_recipe

AGES = (2, 8, 32)
# A rollout is used twice, so that a clip around the policy at the start of the update can act.
TRAINING = f"$start/stale.py {TOY.flags} --steps 320 --prompts-per-step 4 --epochs 2 --export-every 20"
CORRECTIONS = {
    "none": ("No correction", ""),
    "clipped": ("Clipped ratio", "--ratio-to-sampler"),
    "weight": ("Importance weight", "--tis-cap 2 --clip-low 1 --clip-high 1000"),
    "both": ("Weight and clip", "--tis-cap 2"),
}
FLAGS = {"fresh": "--staleness 0"}
FLAGS |= {f"{name}-{k}": f"--staleness {k} {flags}" for k in AGES for name, (_, flags) in CORRECTIONS.items()}
RATES = dict.fromkeys(FLAGS, "3e-4") | {"clipped-32": "1e-3"}  # each arm's best of three
ARMS = {arm: f"{TRAINING} {flags} --learning-rate {RATES[arm]}" for arm, flags in FLAGS.items()}


def prepare(start: Path) -> None:
    """No run here resumes, so the queue is not saved. Copying it in every step would take most of the time."""
    script = start / "stale.py"
    write_recipe("stale-rollouts", script)
    script.write_text(script.read_text().replace(", queue=queue", ""))


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    pairs = {
        "Final reward: fresh samples minus k = 32 with no correction": ("fresh", "none-32"),
        "At k = 32, the clipped ratio minus no correction": ("clipped-32", "none-32"),
        "At k = 32, the importance weight minus no correction": ("weight-32", "none-32"),
        "At k = 32, the importance weight minus the clipped ratio": ("weight-32", "clipped-32"),
        "The same at k = 8": ("weight-8", "clipped-8"),
        "At k = 32, weight and clip minus the clipped ratio": ("both-32", "clipped-32"),
    }
    reward = {arm: runs.end(arm, "reward") for arm in ARMS}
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
    advice="Tune the learning rate first. These runs do not rank the corrections",
    toy=TOY,
    prepare=prepare,
    arms=ARMS,
    measure=measure,
    metrics={"reward": "Reward"},
    tests=tests,
    panels=panels,
)
