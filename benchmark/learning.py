"""Rerun learning experiments, and compare them with the stored runs: `python -m benchmark.learning`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tyro

from benchmark.lab import pages
from benchmark.lab.experiments import EXPERIMENTS
from benchmark.lab.reruns import make_missing
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib.charts import Line, draw, table, write_csv
from benchmark.lib.command import launch
from benchmark.lib.curves import Curves, aligned
from benchmark.lib.files import STORED, require_free
from benchmark.lib.intervals import TOO_FEW, prediction_interval
from common.errors import require

FALSE_ALARMS = 0.002  # for each arm, so the four scripts together stay below one in a hundred


@dataclass
class Args(StoreFlags):
    """Exits with 1 if your runs disagree with the stored ones, and with 2 if they could not be made."""

    experiments: tuple[str, ...] = tuple(EXPERIMENTS)  # each as NAME, or as NAME:ARM for one of its arms
    seeds: int | None = None  # how many; by default as many as are stored
    only_seeds: tuple[int, ...] = ()  # these seeds, instead of the first of the stored ones
    workers: int = 2  # runs at a time, with one thread each


def gains(runs: Sequence[Curves], metric: str) -> np.ndarray:
    """How far each curve's best point lies above its start, for the seeds that gain at least half of the median.

    Correct code also collapses on a few seeds, early or late. If those counted, any rerun would be in range.
    """
    _, values = aligned(runs, metric)
    found = values[:, 1:].max(axis=1) - values[:, 0]
    return found[found >= np.median(found) / 2] if np.median(found) > 0 else found


def allowed(stored: Sequence[Curves], metric: str, seeds: int) -> tuple[float, float]:
    """The range that the stored runs allow for the mean gain of so many new seeds."""
    known = gains(stored, metric)
    low, high = prediction_interval(known, seeds, FALSE_ALARMS)
    # Few seeds give a wide interval. If all of them gained far more than an evaluation's noise, a rerun must gain too.
    steps, noise = aligned(stored, metric.partition("reward/")[0] + "reward/stderr")
    if steps and known.min() > 5 * noise.max():
        low = max(low, 2 * noise.max())
    return low, high


def verdict(gain: float, stored_gain: float, low: float, high: float) -> str:
    """A range that would also accept half the stored gain shows no agreement."""
    if not low <= gain <= high:
        return "DISAGREES"
    return TOO_FEW if low <= stored_gain / 2 <= high else "agrees"


def rerun(args: Args, name: str, arms: Sequence[str], seeds: Sequence[int] | None) -> bool:
    """Make the runs, and report them beside the stored ones. Returns whether they agree."""
    experiment, storing = EXPERIMENTS[name], args.results.resolve() == STORED.resolve()
    results = Results(args.results / "learning", name)
    if not storing:
        require_free(*(args.results / f"{name}{end}" for end in (".png", ".csv", ".md", "-verdict.md")))
    if not args.reprint:
        make_missing(experiment, arms, seeds, results, (Args.results if storing else args.results) / name, args.workers)
    if storing:
        return True
    lines, verdicts, metric = [], [], next(iter(experiment.metrics))
    for arm in arms:
        stored = pages.stored_line(name, arm)
        yours = pages.line_of(name, arm, results.curves(arm, seeds or experiment.seeds_of(arm))).runs
        lines += [stored] if stored.runs else []
        lines.append(Line(f"{stored.label}, yours", yours, stored.colour, "o:"))
        if stored.runs and len(aligned(yours, metric)[0]) > 1:
            counted = gains(yours, metric)
            low, high = allowed(stored.runs, metric, len(counted))
            outcome = verdict(counted.mean(), gains(stored.runs, metric).mean(), low, high)
            figures = f"{len(counted)} of {len(yours)}", f"{counted.mean():.3f}", f"{low:.3f} to {high:.3f}"
            verdicts.append([stored.label, *figures, outcome])
    draw(pages.panels(name, lines), args.results / f"{name}.png")
    write_csv(lines, [*experiment.metrics], args.results / f"{name}.csv")
    publish(args.results, name, *table(lines, experiment.metrics))
    if verdicts:
        header = ["Run", "Seeds that count", "Your mean gain", "Stored seeds allow", "Verdict"]
        publish(args.results, f"{name}-verdict", header, verdicts)
    print(f"Your curves are drawn over the stored ones in {args.results / name}.png")
    return all(row[-1] != "DISAGREES" for row in verdicts)


def main(args: Args) -> None:
    require(args.workers > 0 and (args.seeds is None or args.seeds > 0), "--seeds and --workers must be at least 1.")
    chosen: dict[str, dict[str, None]] = {}
    for name, _, arm in (spec.partition(":") for spec in args.experiments):
        require(name in EXPERIMENTS, f"There is no experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
        arms = EXPERIMENTS[name].arms
        require(not arm or arm in arms, f"{name} has no arm {arm!r}. Choose from {', '.join(arms)}.")
        chosen.setdefault(name, {}).update(dict.fromkeys([arm] if arm else arms))
    agree = True
    for name, wanted in chosen.items():
        first = EXPERIMENTS[name].seeds.start
        seeds = sorted(set(args.only_seeds)) or (range(first, first + args.seeds) if args.seeds else None)
        agree &= rerun(args, name, [*wanted], seeds)
    if args.results.resolve() == STORED.resolve():
        pages.write()
    if not agree:
        sys.exit("Your runs lie outside what the stored spread allows.")


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
