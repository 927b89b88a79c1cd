"""Rerun claims, and compare the outcomes with the stored ones: `python -m benchmark.claims optimum --seeds 2`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from benchmark.claims.shared.claim import LONGER, LONGER_SEEDS, Runs, experiment, find, names
from benchmark.claims.shared.verdict import Test, rerun_verdict, verdict
from benchmark.lab.reruns import make_missing
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib.charts import draw, table
from benchmark.lib.command import launch
from benchmark.lib.files import STORED
from benchmark.lib.intervals import with_margin
from common.errors import require


@dataclass
class Args(StoreFlags):
    """Always trains, unless --reprint. Exits with 1 if an outcome disagrees with the stored one, and 2 on an error."""

    claims: tyro.conf.Positional[tuple[str, ...]] = ()  # by default all
    seeds: int | None = None  # how many; by default as many as are stored
    first_seed: int = 10  # use lower ones to choose the settings of a new claim
    arms: tuple[str, ...] = ()  # train only these arms, and take the others from --results
    longer: bool = False  # instead, check whether each test's outcome changes in longer runs, on fewer seeds
    workers: int = 2  # runs at a time, with one thread each


def read(results: Results, name: str, seeds: Sequence[int]) -> Runs:
    return Runs({arm: results.curves(arm, seeds) for arm in find(name).arms})


def stored_runs(name: str) -> Runs | None:
    """None for a claim that is not yet stored in full."""
    results, seeds = Results(STORED / "claims", name), find(name).seeds
    whole = all(f"{arm} {seed}" in results.runs for arm in find(name).arms for seed in seeds)
    return read(results, name, seeds) if whole else None


def tested_arms(name: str) -> list[str]:
    """The trained arms that the claim's tests read."""
    claim, stored = find(name), stored_runs(name)
    require(stored, f"Store the runs of {name} before you make longer ones.")
    assert stored
    claim.tests(stored)
    return [arm for arm, training in claim.arms.items() if arm in stored.used and isinstance(training, str)]


def longer_tests(folder: Path, name: str) -> Sequence[Test]:
    """Empty if the folder has no longer runs. An arm that trains nothing has no length, and stays as it is stored."""
    results, seeds = Results(folder / "claims", f"{name}-longer"), find(name).seeds[:LONGER_SEEDS]
    if not results.runs:
        return []
    usual = read(Results(STORED / "claims", name), name, seeds)
    return find(name).tests(Runs(usual.curves | {arm: results.curves(arm, seeds) for arm in tested_arms(name)}))


def is_unaffected(usual: Test, longer: Test) -> bool:
    """Some tests read only exact arms, or the start of a run."""
    return np.array_equal(longer.values, usual.values[:LONGER_SEEDS])


def changes(usual: Test, longer: Test) -> bool:
    """Whether the mean has crossed the bound. So few seeds seldom give a verdict of their own."""
    return not is_unaffected(usual, longer) and usual.passes(usual.values.mean()) != longer.passes(longer.values.mean())


def longer_figure(usual: Test, longer: Test) -> str:
    if is_unaffected(usual, longer):
        return "the same"
    return figure(longer) + (", **changes**" if changes(usual, longer) else "")


def figure(test: Test) -> str:
    return with_margin(test.values, digits=4 if abs(test.bound) <= 0.01 else 3)


def report(args: Args, name: str, runs: Runs, stored: Runs | None) -> bool:
    """A figure, a table of the arms, and one of the tests. Returns whether they agree with the stored ones."""
    claim, folder = find(name), args.results
    draw(claim.panels(runs), folder / "claims" / f"{name}.png", columns=1)
    trained = [
        runs.line(arm, f"`{arm}`", colour=0) for arm, training in claim.arms.items() if isinstance(training, str)
    ]
    if trained:
        publish(folder, f"claim-{name}-arms", *table(trained, {x: y for x, y in claim.metrics.items() if y}))
    tests, header = claim.tests(runs), ["Test", "The claim needs", "Measured", "Verdict"]
    rows = [[test.what, f"{test.side} {test.bound:g}", figure(test), test.verdict()] for test in tests]
    if stored:
        header = [*header[:2], "Yours", "Stored", "Stored verdict", "Your rerun"]
        for row, yours, known in zip(rows, tests, claim.tests(stored), strict=True):
            row[3:] = [figure(known), known.verdict(), rerun_verdict(yours, known)]
    agree = all(row[-1] != "DISAGREES" for row in rows)
    if longer := longer_tests(folder, name):
        header.append(f"{LONGER}× the steps")
        for row, usual, test in zip(rows, tests, longer, strict=True):
            row.append(longer_figure(usual, test))
    publish(folder, f"claim-{name}", header, rows)
    print(f"The figure is {folder / 'claims' / name}.png")
    return agree


def check_longer(args: Args, name: str) -> None:
    claim, commands, arms = find(name), experiment(name, longer=True), tested_arms(name)
    if arms and not args.reprint:
        results = Results(args.results / "claims", f"{name}-longer")
        make_missing(commands, arms, commands.seeds, results, scratch(args, f"{name}-longer"), args.workers)
    pairs = zip(claim.tests(stored_runs(name) or Runs({})), longer_tests(args.results, name), strict=False)
    rows = [[a.what, f"{a.side} {a.bound:g}", figure(a), longer_figure(a, b)] for a, b in pairs]
    header = ["Test", "The claim needs", "Stored", f"{LONGER}× the steps"]
    publish(args.results, f"claim-{name}-longer", header, rows)


def scratch(args: Args, name: str) -> Path:
    """Where the runs train. The stored results keep only their curves."""
    return (Args.results if args.results.resolve() == STORED.resolve() else args.results) / "claims" / name


def write_overview() -> None:
    rows = []
    for name in names():
        if runs := stored_runs(name):
            claim = find(name)
            says = f"[{claim.says}](#{name})"
            tests, longer = claim.tests(runs), longer_tests(STORED, name)
            changed = f"{sum(map(changes, tests, longer))} of {len(tests)}" if longer else ""
            rows.append([says, verdict(tests), changed, claim.advice])
    publish(STORED, "claims", ["Claim", "Verdict", f"Tests that change at {LONGER}× the steps", "What to do"], rows)


def main(args: Args) -> None:
    require(args.workers > 0 and (args.seeds is None or args.seeds > 0), "--seeds and --workers must be at least 1.")
    experiments = {name: experiment(name) for name in args.claims or names()}
    storing, own_seeds = args.results.resolve() == STORED.resolve(), args.seeds or args.first_seed != Args.first_seed
    require(not (storing and own_seeds), "The stored results have fixed seeds. Drop --seeds and --first-seed.")
    require(not (args.longer and (own_seeds or args.arms)), "--longer has fixed seeds and arms.")
    disagreeing = []
    for name, commands in experiments.items():
        if args.longer:
            check_longer(args, name)
            continue
        results = Results(args.results / "claims", name)
        seeds = range(args.first_seed, args.first_seed + (args.seeds or len(commands.seeds)))
        if not args.reprint:
            arms = args.arms or [*commands.arms]
            require({*arms} <= commands.arms.keys(), f"The arms of {name} are {', '.join(commands.arms)}.")
            results.runs = {key: run for key, run in results.runs.items() if key.split()[0] not in arms}  # reuse none
            make_missing(commands, arms, seeds, results, scratch(args, name), args.workers)
        if not report(args, name, read(results, name, seeds), None if storing else stored_runs(name)):
            disagreeing.append(name)
    if storing:
        write_overview()
    if disagreeing:
        sys.exit(f"Your outcome disagrees with the stored one for: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
