"""Choose the stored curves that each table and plot of the manual shows."""

from collections.abc import Sequence
from dataclasses import replace

from benchmark.lib.charts import Line, Panel, change, draw, table
from benchmark.lib.curves import Curves, aligned
from benchmark.lib.experiments import EXPERIMENTS, REWARD, SCRIPTS
from benchmark.lib.files import STORED
from benchmark.lib.intervals import with_margin
from benchmark.lib.store import Results, publish

COLOURS = {"grpo": "#0072b2", "rloo": "#009e73", "ppo": "#d55e00", "gpo": "#cc79a7"}
COLOURS |= {"dr_grpo": "#56b4e9", "dapo": "#e69f00", "maxrl": "#6a3d9a", "dpo": "#6a3d9a", "exact": "black"}
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")  # for arms that are not algorithms
VARIANTS = {"by-length": "divided by length", "as-trl": "no gradient clipping"}
TASKS = ("parity", "sentiment", "arithmetic")  # those that have all four scripts, and a peer


def stored_line(experiment: str, arm: str) -> Line:
    runs = Results(STORED / "learning", experiment).runs
    curves = [runs[name]["curves"] for seed in EXPERIMENTS[experiment].seeds if (name := f"{arm} {seed}") in runs]
    return line_of(experiment, arm, curves)


def line_of(experiment: str, arm: str, curves: Sequence[Curves]) -> Line:
    """An algorithm has one colour throughout, and TRL's lines are dashed."""
    script, *variant = arm.removeprefix("trl-").split("-", 1)
    if script not in SCRIPTS:
        return Line(arm.capitalize(), curves, "#777777")
    if experiment.startswith("parity") and script == "gpo":  # its step is one update, and the others' is two
        curves = [{name: [(step // 2, x) for step, x in curve] for name, curve in run.items()} for run in curves]
    label = ", ".join([script.upper(), *(VARIANTS.get(word, word) for word in variant)])
    if arm.startswith("trl-"):
        return Line(f"TRL's {label}", curves, COLOURS[script], "-." if variant else "--")
    return Line(label, curves, COLOURS[script], ":" if variant else "-")


def panels(experiment: str, lines: Sequence[Line]) -> list[Panel]:
    labels, other = EXPERIMENTS[experiment].metrics, EXPERIMENTS[experiment].also_against
    shown = [Panel(lines, metric, label) for metric, label in labels.items() if metric != other]
    if other:
        shown.insert(1, Panel(lines, shown[0].metric, shown[0].label, (other, labels[other])))
    return shown


def comparison(experiment: str, script: str, title: str) -> tuple[Panel, list[list[object]]]:
    """A script beside its peers and variants. Those are black and grey, so that close curves can be told apart."""
    arms = [arm for arm in EXPERIMENTS[experiment].arms if script in arm.split("-")]
    ours, *others = (stored_line(experiment, arm) for arm in arms)
    label = EXPERIMENTS[experiment].metrics[REWARD]
    rows = [
        [f"{experiment.capitalize()}: {label.lower()}", ours.label, len(ours.runs), change(ours.runs, REWARD), "", ""]
    ]
    for other, colour in zip(others, ("black", "#777777"), strict=False):
        other.colour = colour
        differences = aligned(other.runs, REWARD)[1] - aligned(ours.runs, REWARD)[1]  # [seeds, steps]
        paired = [with_margin(differences[:, -1]), with_margin(differences[:, 1:].mean(axis=1))]
        rows.append(["", other.label, len(other.runs), change(other.runs, REWARD), *paired])
    return Panel([ours, *others], REWARD, label, title=title), rows


def write() -> None:
    for name, experiment in EXPERIMENTS.items():
        lines = {arm: line for arm in experiment.arms if (line := stored_line(name, arm)).runs}
        publish(STORED, name, *table([*lines.values()], experiment.metrics))
        if name in TASKS:  # a script's variants are drawn on its own page
            draw(
                panels(name, [lines[arm] for arm in lines if not arm.startswith(("gpo-", "ppo-"))]),
                STORED / f"{name}.png",
            )
    for script in SCRIPTS:
        shown, rows = zip(*(comparison(name, script, name.capitalize()) for name in TASKS), strict=True)
        header = ["Task", "Run", "Seeds", "Held out", f"Minus {script.upper()}, at the end", "over the whole curve"]
        publish(STORED, script, header, sum(rows, []))
        draw(shown, STORED / f"{script}.png")
    headline = [comparison("parity", script, script.upper())[0] for script in SCRIPTS[:3]]
    draw([replace(panel, lines=panel.lines[:2], limits=(0.4, 1.02)) for panel in headline], STORED / "beside-trl.png")
