"""A run's metrics as curves."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.lib.files import Row, journal, read_config
from common.run.offline import is_offline, shown_name

Curves = dict[str, list[tuple[float, float]]]  # for each metric, its (step, value) pairs


def separate_evaluation(folder: Path) -> list[Row]:
    """The rows of evaluation.jsonl, unless the run has since been resumed and has evaluated a later step itself."""
    scored = list(journal(folder / "evaluation.jsonl"))
    own = [row["step"] for row in journal(folder / "metrics.jsonl") if any(name.startswith("eval/") for name in row)]
    return scored if scored and scored[-1]["step"] >= max(own, default=0) else []


def read_curves(folder: Path) -> Curves:
    """With `minutes` of training. A separate evaluation replaces the run's own, since its flags may differ."""
    own, scored = list(journal(folder / "metrics.jsonl")), separate_evaluation(folder)
    if scored:
        own = [{name: value for name, value in row.items() if not name.startswith("eval/")} for row in own]
    if (folder / "config.json").is_file() and is_offline(read_config(folder)):
        own = [{shown_name(name): value for name, value in row.items()} for row in own]
    curves: Curves = defaultdict(list)
    for row in own + scored:
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves[name].append((row["step"], value))
    if "time/step" in curves:
        steps, seconds = zip((0, 0.0), *curves["time/step"], strict=True)
        curves["minutes"] = list(zip(steps, accumulate(x / 60 for x in seconds), strict=True))
    return dict(curves)


def aligned(runs: Sequence[Curves], *metrics: str) -> tuple[Any, ...]:
    """The steps at which every run has these metrics, and an array [runs, steps] for each metric."""
    points = [[dict(run.get(metric, ())) for run in runs] for metric in metrics]
    steps = sorted(set.intersection(*(set(curve) for curves in points for curve in curves)))
    return steps, *(np.array([[curve[step] for step in steps] for curve in curves]) for curves in points)
