"""Choose the stored curves that each table and plot of the manual shows."""

from collections.abc import Sequence

from benchmark.curves import aligned, with_margin
from benchmark.experiments import EXPERIMENTS, REWARD, SCRIPTS
from benchmark.plot import Line, Panel, change, draw, table
from benchmark.store import STORED, Results, publish

COLOURS = {"grpo": "#0072b2", "rloo": "#009e73", "ppo": "#d55e00", "gpo": "#cc79a7"}
TASKS = ("parity", "sentiment", "arithmetic")  # those that have all four scripts, and a peer


def stored_line(experiment: str, arm: str) -> Line:
    """An algorithm has one colour throughout, and TRL's lines are dashed."""
    runs = Results(STORED / "learning", experiment).runs
    curves = [runs[name]["curves"] for seed in EXPERIMENTS[experiment].seeds if (name := f"{arm} {seed}") in runs]
    script, _, variant = arm.removeprefix("trl-").partition("-")
    if script not in SCRIPTS:
        return Line(arm.capitalize(), curves, "#777777")
    if arm.startswith("trl-"):
        return Line(f"TRL's {script.upper()}", curves, COLOURS[script], "--")
    return Line(f"{script.upper()} {variant}".strip(), curves, COLOURS[script])


def panels(experiment: str, lines: Sequence[Line]) -> list[Panel]:
    labels, other = EXPERIMENTS[experiment].metrics, EXPERIMENTS[experiment].also_against
    shown = [Panel(lines, metric, label) for metric, label in labels.items() if metric != other]
    if other:
        shown.insert(1, Panel(lines, shown[0].metric, shown[0].label, (other, labels[other])))
    return shown


def beside_trl(experiment: str, script: str, title: str) -> tuple[Panel, list[str]]:
    """A panel and a table's row. TRL's lines are black here, so that two close curves can be told apart."""
    ours, peer = (stored_line(experiment, arm) for arm in (script, f"trl-{script}"))
    label = EXPERIMENTS[experiment].metrics[REWARD]
    row = [f"{experiment.capitalize()}: {label.lower()}", str(len(ours.runs)), change(ours.runs, REWARD)]
    lines = [ours]
    if peer.runs:
        differences = aligned(ours.runs, REWARD)[1] - aligned(peer.runs, REWARD)[1]  # [seeds, steps]
        row += [with_margin(aligned(peer.runs, REWARD)[1][:, -1]), with_margin(differences[:, -1])]
        row.append(with_margin(differences[:, 1:].mean(axis=1)))
        lines.append(Line("TRL", peer.runs, "black", peer.style))
    return Panel(lines, REWARD, label, title=title), row


def write() -> None:
    for name, experiment in EXPERIMENTS.items():
        lines = [stored_line(name, arm) for arm in experiment.arms]
        publish(STORED, name, *table(lines, experiment.metrics))
        if name in TASKS:
            draw(panels(name, lines), STORED / f"{name}.png")
    for script in SCRIPTS:
        shown, rows = zip(*(beside_trl(name, script, name.capitalize()) for name in TASKS), strict=True)
        header = ["Task", "Seeds", f"`{script}.py`", "TRL", "Difference at the end", "over the whole curve"]
        width = max(map(len, rows))
        publish(STORED, script, header[:width], [row + [""] * (width - len(row)) for row in rows])
        draw(shown, STORED / f"{script}.png")
    draw([beside_trl("parity", script, script.upper())[0] for script in SCRIPTS[:3]], STORED / "beside-trl.png")
