"""Draw curves over seeds, and write their table."""

import csv
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmark.lib.curves import Curves, aligned
from benchmark.lib.files import replacing
from benchmark.lib.intervals import margin, with_margin

SEEDS_FOR_A_BAND = 5  # with fewer, the interval is so wide that it hides the curves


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


def draw(panels: Sequence[Panel], path: Path, columns: int = 0) -> None:
    """A thick line is the mean, and a thin line is one seed. A band is the mean's 95% interval, from five seeds on."""
    if not columns:
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure, handles = Figure(figsize=(max(3.3 * columns, 5), 2.8 * rows + 0.6), layout="constrained"), {}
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
                axes.plot(x.T, y.T, line.style, color=line.colour, alpha=0.3, linewidth=0.5, markersize=0)
                style: dict[str, Any] = {"color": line.colour, "linewidth": 2, "markersize": 4}
                (handles[line.label],) = axes.plot(x.mean(0), y.mean(0), line.style if steps[1:] else "o", **style)
                if len(y) >= SEEDS_FOR_A_BAND:
                    low, high, alpha = y.mean(0) - margin(y), y.mean(0) + margin(y), 0.3 / max(len(panel.lines), 2)
                    low = np.maximum(low, y.min(0)) if "y" in panel.log else low  # it may be below 0
                    axes.fill_between(x.mean(0), low, high, color=line.colour, alpha=alpha, linewidth=0)
        if "x" in panel.log:  # the default ticks of a short logarithmic axis overlap
            axes.set_xticks(steps, map(str, steps))
            axes.set_xticks([], minor=True)
        for label, level in panel.levels.items():
            axes.axhline(level, color="black", linestyle="--", linewidth=1)
            axes.annotate(label, (1.01, level), xycoords=("axes fraction", "data"), va="center")
        axes.set_ylim(panel.limits)
        axes.set_ylabel(panel.label, parse_math=False)
        axes.set(xlabel=panel.against[1], title=panel.title)
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    labels = [textwrap.fill(label, 40 * columns) for label in handles]
    across = min(2 * columns, 4) if max(map(len, labels)) < 22 else 1
    legend = figure.legend(handles.values(), labels, loc="outside lower center", ncols=across, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels hold users' flags
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with replacing(path):
        figure.savefig(path, dpi=100)
        if path.suffix == ".png":  # a palette makes the file a third of the size
            Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def change(runs: Sequence[Curves], metric: str) -> str:
    """The mean at the first step, and at the last step that all seeds reached."""
    steps, values = aligned(runs, metric)
    if not steps:
        return ""
    digits = 1 if abs(values).max() >= 2 else 3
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
