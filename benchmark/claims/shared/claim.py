"""What a claim's file declares, and how the files are found."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmark.claims.shared.toy import Exact, Toy
from benchmark.claims.shared.verdict import Test
from benchmark.lab.experiments import Experiment
from benchmark.lib.charts import COLOURS, PALETTE, Line, Panel
from benchmark.lib.curves import Curves, aligned
from benchmark.lib.files import Row
from common.errors import require

LONGER, LONGER_SEEDS = 3, 3  # the check of a verdict has this many times the steps, on this many seeds


@dataclass
class Runs:
    """Each arm's curves, one set for each seed. Arms share their seeds, so a difference of two arrays is paired."""

    curves: dict[str, list[Curves]]
    used: set[str] = field(default_factory=set)  # the arms whose values have been read

    def values(self, arm: str, metric: str) -> np.ndarray:
        """[seeds, steps]"""
        self.used.add(arm)
        return aligned(self.curves[arm], metric)[1]

    def start(self, arm: str, metric: str) -> np.ndarray:
        return self.values(arm, metric)[:, 0]

    def end(self, arm: str, metric: str) -> np.ndarray:
        return self.values(arm, metric)[:, -1]

    def average(self, arm: str, metric: str) -> np.ndarray:
        """[seeds] the mean over the run, without its start."""
        return self.values(arm, metric)[:, 1:].mean(axis=1)

    def when(self, arm: str, metric: str, other: str, reaches: float) -> np.ndarray:
        """[seeds] a metric at the moment when another first reaches a level, or at the end if it never does."""
        pairs = zip(np.maximum.accumulate(self.values(arm, other), axis=1), self.values(arm, metric), strict=True)
        return np.array([np.interp(reaches, x, y) for x, y in pairs])

    def falling_short(self, arms: Sequence[str], metric: str, level: float) -> str:
        """For the name of a test that uses `when`: how many runs count with their end instead."""
        runs = sum((self.values(arm, metric).max(axis=1) < level).sum() for arm in arms)
        return f" (or the end, in the {runs} runs that stay below it)" if runs else ""

    def line(self, arm: str, label: str, style: str = "-", colour: int | str | None = None) -> Line:
        """By default, the algorithm that starts the arm's name decides the colour. A number picks from a palette."""
        if isinstance(colour, int):
            colour = PALETTE[colour]
        return Line(label, self.curves.get(arm, []), colour or COLOURS[arm.split("-")[0]], style)

    def ends(self, arms: Mapping[float, str], label: str, style: str = "o-", colour: int | None = None) -> Line:
        """A line through the final values of several arms. Their keys take the place of the steps."""
        line = self.line(next(iter(arms.values())), label, style, colour)
        line.runs = [
            {metric: [(x, self.curves[arm][seed][metric][-1][1]) for x, arm in arms.items()] for metric in curves}
            for seed, curves in enumerate(line.runs)
        ]
        return line


def points(line: Line, values: Mapping[float, np.ndarray]) -> Line:
    """A line like this one, whose metric "y" has these values [seeds] at these places on the x axis."""
    curves = [{"y": list(zip(values, seed, strict=True))} for seed in zip(*values.values(), strict=True)]
    return Line(line.label, curves, line.colour, line.style)


@dataclass(frozen=True, kw_only=True)
class Claim:
    number: int  # its place on the page
    says: str
    advice: str  # what to do, for the table at the top of the page
    toy: Toy
    prepare: Callable[[Path], None] | None = None  # adds to a seed's starting folder; `random` and torch are seeded
    seeds: range = range(10, 20)  # settings and tests were chosen on lower ones
    # An arm is training commands, joined by " && ". Or it trains nothing, and is a function that gives the metrics.
    arms: Mapping[str, str | Callable[[Exact], list[Row]]]
    measure: Callable[[Exact, Tensor, Row], Row] | None = None  # the metrics of a policy, given the run's flags
    metrics: dict[str, str]  # those to store, with a label for those that the table of arms shows
    tests: Callable[[Runs], Sequence[Test]]
    panels: Callable[[Runs], Sequence[Panel]]


def names() -> list[str]:
    files = Path(__file__).parents[1].glob("[!_]*.py")
    return sorted((path.stem.replace("_", "-") for path in files), key=lambda name: (module_claim(name).number, name))


def module_claim(name: str) -> Claim:
    return importlib.import_module(f"benchmark.claims.{name.replace('-', '_')}").CLAIM


def find(name: str) -> Claim:
    require(name in names(), f"There is no claim {name!r}. Choose from {', '.join(names())}.")
    return module_claim(name)


def experiment(name: str, longer: bool = False) -> Experiment:
    """The claim as literal commands: write a start for each seed, train, and measure the exported models."""
    claim, arms = find(name), {}
    measure = f"-m benchmark.claims.shared.measure {name} $run"
    for arm, training in claim.arms.items():
        if isinstance(training, str):
            if longer:
                training = re.sub(r"(?<=--steps )\d+", lambda steps: str(LONGER * int(steps[0])), training)
            arms[arm] = [*f"{training} --seed $seed --output-dir $run".split(" && "), measure]
        else:
            arms[arm] = [f"{measure} --arm {arm} --start $start"]
    setup = f"-m benchmark.claims.shared.start {name} $start --seed $seed"
    seeds = claim.seeds[:LONGER_SEEDS] if longer else claim.seeds
    return Experiment(arms, claim.metrics, seeds, [setup], also_kept=())
