"""Choose the stored curves that each table and plot of the manual shows."""

from collections.abc import Sequence
from dataclasses import replace

from benchmark.lab import frontier
from benchmark.lab.experiments import EXPERIMENTS, REWARD, SCRIPTS
from benchmark.lab.store import Results, publish
from benchmark.lib.charts import COLOURS, Line, Panel, draw, table
from benchmark.lib.curves import Curves, aligned
from benchmark.lib.files import STORED
from benchmark.lib.intervals import with_margin

VARIANTS = {"by-length": "divided by length", "as-trl": "no gradient clipping", "short": "short run"}
# An arm, and the arm to subtract from it.
PAIRS = {
    "parity": {"trl-grpo": "grpo", "trl-rloo": "rloo", "trl-ppo": "ppo", "ppo-as-trl": "ppo", "gpo-by-length": "gpo"},
    "gym": dict.fromkeys(("rloo", "ppo", "gpo", "sft"), "grpo") | {"trl-grpo-short": "grpo-short"},
}


def stored_line(experiment: str, arm: str) -> Line:
    runs, seeds = Results(STORED / "learning", experiment).runs, EXPERIMENTS[experiment].seeds_of(arm)
    return line_of(experiment, arm, [runs[name]["curves"] for seed in seeds if (name := f"{arm} {seed}") in runs])


def stored_lines(experiment: str) -> list[Line]:
    return [line for arm in EXPERIMENTS[experiment].arms if (line := stored_line(experiment, arm)).runs]


def line_of(experiment: str, arm: str, curves: Sequence[Curves]) -> Line:
    """An algorithm has one colour throughout, and TRL's lines are dashed."""
    script, *variant = arm.removeprefix("trl-").split("-", 1)
    if arm == "sft":
        return Line("More demonstrations", curves, COLOURS["sft"])
    if script not in (*SCRIPTS, "dpo"):
        return Line(f"`{arm}`" if experiment == "gym-screen" else arm.capitalize(), curves, "#777777")
    if experiment.startswith("parity") and script == "gpo":  # its step is one update, and the others' is two
        curves = [{name: [(step // 2, x) for step, x in curve] for name, curve in run.items()} for run in curves]
    label = ", ".join([script.upper(), *(VARIANTS.get(word, word) for word in variant)])
    if arm.startswith("trl-"):
        return Line(f"TRL's {label}", curves, COLOURS[script], "-." if variant else "--")
    return Line(label, curves, COLOURS[script], ":" if variant else "-")


def panels(experiment: str, lines: Sequence[Line]) -> list[Panel]:
    labels = EXPERIMENTS[experiment].metrics
    if experiment != "gym":
        return [Panel(lines, metric, label) for metric, label in labels.items()]
    held_out, minutes = next(iter(labels)), ("minutes", "Minutes of training")
    return [Panel(lines, held_out, "Greedy accuracy, held out", axis) for axis in (("step", "Steps"), minutes)]


def differences(experiment: str) -> tuple[list[str], list[list[object]]]:
    """Of the first metric at each run's end, paired by seed."""
    rows: list[list[object]] = []
    for pair in PAIRS[experiment].items():
        one, other = (stored_line(experiment, arm) for arm in pair)
        ends = [aligned(line.runs, next(iter(EXPERIMENTS[experiment].metrics)))[1][:, -1] for line in (one, other)]
        seeds = min(map(len, ends))
        rows.append([one.label, other.label, seeds, with_margin(ends[0][:seeds] - ends[1][:seeds])])
    return ["Run", "Minus", "Seeds", "Difference at the end"], rows


def write() -> None:
    for name, experiment in EXPERIMENTS.items():
        lines = stored_lines(name)
        if name == "gym":  # for a comparison at equal minutes
            early = [
                {metric: [x for x in curve if x[0] <= 3] for metric, curve in run.items()} for run in lines[-1].runs
            ]
            lines.append(replace(lines[-1], label="The same, stopped early", runs=early))
        if name != "frontier":
            publish(STORED, name, *table(lines, experiment.metrics))
    for name in PAIRS:
        publish(STORED, f"{name}-differences", *differences(name))
    start, *trained = stored_lines("frontier")
    publish(STORED, "frontier", *frontier.table(start, trained))
    draw([frontier.panel(start, trained)], STORED / "frontier.png")
    shown = [stored_line("gym", arm) for arm in (*SCRIPTS, "sft")]
    shown.append(replace(stored_line("gym", "trl-grpo-short"), label="TRL's GRPO", colour="black", style="--"))
    draw(panels("gym", shown), STORED / "gym.png")
    beside_trl = []
    for script in SCRIPTS[:3]:
        ours, peer = (stored_line("parity", arm) for arm in (script, f"trl-{script}"))
        lines = [ours, replace(peer, label="TRL", colour="black")]
        beside_trl.append(Panel(lines, REWARD, "Sampled accuracy", title=ours.label, limits=(0.4, 1.02)))
    draw(beside_trl, STORED / "beside-trl.png")
