"""Draw curves over seeds, and write their table."""

import csv
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from benchmark.lib.curves import Curves, aligned
from benchmark.lib.files import replacing
from benchmark.lib.intervals import margin, with_margin

SEEDS_FOR_A_BAND = 5  # with fewer, the interval is so wide that it hides the curves
COLOURS = {"grpo": "#0072b2", "rloo": "#009e73", "ppo": "#d55e00", "gpo": "#cc79a7", "dpo": "#6a3d9a"}
COLOURS |= {"dr_grpo": "#8c510a", "dapo": "#e69f00", "maxrl": "#b2182b", "sft": "#666666", "exact": "black"}
PALETTE = ("#e41a1c", "#7f7f7f", "#b8a000", "#542788", "#56b4e9", "#8c510a")  # for arms that are not algorithms


@dataclass
class Line:
    label: str
    runs: Sequence[Curves]  # one for each seed
    colour: str
    style: str = "-"


@dataclass
class Panel:
    lines: Sequence[Line]
    metric: str
    label: str
    against: tuple[str, str] = ("step", "Steps")  # a metric, and its label
    title: str = ""
    log: str = ""  # the logarithmic axes: "x", "y" or "xy"
    limits: tuple[float, float] | None = None  # of the y axis, for panels that are compared
    levels: dict[str, float] = field(default_factory=dict)  # exact answers, drawn as labelled horizontal lines
    marks: dict[str, tuple[float, float]] = field(default_factory=dict)  # labels below points
    marks_above: dict[str, tuple[float, float]] = field(default_factory=dict)


def band(y: np.ndarray, logarithmic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of the mean. It stops at 0 for a metric that is never negative, and also at 1 for a share."""
    low, high = y.mean(0) - margin(y), y.mean(0) + margin(y)
    if y.min() >= 0:
        low = np.maximum(low, y.min(0) if logarithmic else 0)
        high = np.minimum(high, 1 if y.max() <= 1 else math.inf)
    return low, high


def plot_line(axes: Any, line: Line, x: np.ndarray, y: np.ndarray, panel: Panel) -> Any:
    """x and y are [seeds, steps]. With one step, the seeds and their mean are dots."""
    if y.shape[1] == 1:
        axes.plot(x, y, ".", color=line.colour, alpha=0.6, markersize=4)
        face = line.colour if line.style == "-" else "none"
        return axes.plot(x.mean(), y.mean(), "o", color=line.colour, markerfacecolor=face, markersize=7)[0]
    axes.plot(x.T, y.T, line.style, color=line.colour, alpha=0.3, linewidth=0.5, markersize=0)
    if len(y) >= SEEDS_FOR_A_BAND:
        alpha = 0.3 / max(len(panel.lines), 2)
        axes.fill_between(x.mean(0), *band(y, "y" in panel.log), color=line.colour, alpha=alpha, linewidth=0)
    return axes.plot(x.mean(0), y.mean(0), line.style, color=line.colour, linewidth=2, markersize=4)[0]


def draw(panels: Sequence[Panel], path: Path, columns: int = 0) -> None:
    """A thick line is the mean, and a thin line is one seed. A band is the mean's 95% interval, from five seeds on."""
    if not columns:
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure, handles = Figure(figsize=(max(3.3 * columns, 5), 2.8 * rows + 0.3), layout="constrained"), {}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.locator_params("x", integer=panel.against[1] == "Steps")
        axes.set(**{f"{axis}scale": "log" for axis in panel.log})
        for line in panel.lines:
            steps, y = aligned(line.runs, panel.metric)
            x = np.broadcast_to(steps, y.shape)
            if panel.against[0] != "step":
                steps, x, y = aligned(line.runs, panel.against[0], panel.metric)
            if steps:
                handles[line.label] = plot_line(axes, line, x, y, panel)
        if "x" in panel.log:  # the default ticks of a short logarithmic axis overlap
            axes.set_xticks(steps, map(str, steps))
            axes.set_xticks([], minor=True)
        for label, level in panel.levels.items():
            axes.axhline(level, color="black", linestyle="--", linewidth=1)
            axes.annotate(label, (1.01, level), xycoords=("axes fraction", "data"), va="center")
        for label, point in panel.marks.items():
            axes.annotate(label, point, (4, -14), textcoords="offset points")
        for label, point in panel.marks_above.items():
            axes.annotate(label, point, (-4, 6), textcoords="offset points", ha="right")
        axes.set_ylim(panel.limits)
        axes.set_ylabel(textwrap.fill(panel.label, 30), parse_math=False)
        axes.set(xlabel=panel.against[1], title=panel.title)
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    width, height = figure.get_size_inches()
    across = min(max(int(width * 13 / (max(map(len, handles)) + 8)), 1), 4)  # about 13 characters fit an inch
    figure.set_size_inches(width, height + 0.22 * math.ceil(len(handles) / across))
    legend = figure.legend(handles.values(), [*handles], loc="outside lower center", ncols=across, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels hold users' flags
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with replacing(path), rc_context({"pdf.fonttype": 42}):  # TrueType, which publishers ask for
        figure.savefig(path, dpi=150)
        if path.suffix == ".png":  # a palette makes the file a third of the size
            Image.open(path).convert("RGB").quantize(method=Image.Quantize.MEDIANCUT).save(path, optimize=True)


def digits_for(values: np.ndarray) -> int:
    largest = abs(values).max()
    if 1e-9 < largest < 0.01:
        return 2 - math.floor(math.log10(largest))
    if largest < 2:
        return 3
    return 2 if largest < 100 else 1


def change(runs: Sequence[Curves], metric: str) -> str:
    """The mean at the first step, and at the last step that all seeds reached."""
    steps, values = aligned(runs, metric)
    if not steps:
        return ""
    digits = min(digits_for(values), 3)
    changes = (values != values[:, :1]).any()
    start = f"{values[:, 0].mean():z.{digits}f} → " if changes and abs(values[:, 0]).max() > 5e-4 else ""
    return start + with_margin(values[:, -1], digits)


def table(lines: Sequence[Line], metrics: dict[str, str]) -> tuple[list[str], list[list[Any]]]:
    rows = []
    for line in lines:
        last_step = max((step for metric in metrics for step in aligned(line.runs, metric)[0]), default="")
        rows.append([line.label, len(line.runs), last_step, *(change(line.runs, metric) for metric in metrics)])
    return ["Run", "Seeds", "Steps", *metrics.values()], rows


def write_csv(lines: Sequence[Line], metrics: Sequence[str], path: Path) -> None:
    with replacing(path), path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["run", "seeds", "metric", "step", "minutes", "mean", "low", "high"])
        for line in lines:
            timed_steps, minutes = aligned(line.runs, "minutes")
            times = dict(zip(timed_steps, minutes.mean(0), strict=True))
            for metric in metrics:
                steps, values = aligned(line.runs, metric)
                for step, seeds in zip(steps, values.T, strict=True):
                    interval = [seeds.mean() + side * margin(seeds) if len(seeds) > 1 else "" for side in (-1, 1)]
                    writer.writerow([line.label, len(seeds), metric, step, times.get(step), seeds.mean(), *interval])
