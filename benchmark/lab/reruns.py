"""Make the runs of one of our experiments that a results file lacks."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from string import Template

from benchmark.lab.experiments import Experiment
from benchmark.lab.store import Results, origin
from benchmark.lib.curves import read_curves
from benchmark.lib.files import ROOT, Row, journal, new_scratch, require_scratch
from benchmark.lib.sweep import Job, sweep
from common.errors import require


def literal(commands: Sequence[str], folder: Path, arm: str, seed: int) -> list[str]:
    """The commands as they can be typed in the project's root."""
    run, start = (os.path.relpath(folder / f"{name}-{seed}", ROOT) for name in (arm, "start"))
    values = {"seed": seed, "run": shlex.quote(run), "start": shlex.quote(start)}
    lines = [shlex.join(shlex.split(Template(command).substitute(values))) for command in commands]
    return [line if line.startswith("patch ") else f"python {line}" for line in lines]


def _figures(experiment: Experiment, folder: Path) -> Row:
    """A finished run's curves. Only its final model stays, since a real model takes gigabytes."""
    for pattern in ("**/checkpoints", "models", "samples/model"):
        for weights in list(folder.glob(pattern)):
            shutil.rmtree(weights)
    curves = read_curves(folder)
    if "success_rate" in experiment.also_kept:  # of each held-out prompt, whose row takes the place of the step
        curves["success_rate"] = [(x["row"], fmean(x["rewards"])) for x in journal(folder / "eval_rollouts.jsonl")]
    kept = [name for name in (*experiment.metrics, *experiment.also_kept) if name in curves]
    return {name: [[step, float(f"{value:.4g}")] for step, value in curves[name]] for name in kept}


def make_missing(
    experiment: Experiment,
    arms: Sequence[str],
    seeds: Sequence[int] | None,
    results: Results,
    folder: Path,
    workers: int,
) -> None:
    """Each run is added to `results` when it ends, so an interruption loses only the runs in progress.

    Without `seeds`, each arm has those of the experiment.
    """
    at_start = origin(None)
    at_start["machine"]["threads"] = 1

    def made_by(arm: str, seed: int) -> Row:
        return at_start | {"flags": literal([*experiment.setup, *experiment.arms[arm]], folder, arm, seed)}

    def job(arm: str, seed: int, commands: Sequence[str]) -> Job:
        return Job(f"{arm} {seed}", literal(commands, folder, arm, seed), folder / f"{arm}-{seed}", directory=ROOT)

    pairs = [(arm, seed) for arm in arms for seed in seeds or experiment.seeds_of(arm)]
    wanted = {f"{arm} {seed}": (arm, seed) for arm, seed in sorted(pairs, key=lambda pair: pair[1])}
    missing = {name: run for name, run in wanted.items() if not results.has(name, made_by(*run))}
    runs = [job(arm, seed, experiment.arms[arm]) for arm, seed in missing.values()]
    unstarted = sorted({seed for _, seed in missing.values()}) if experiment.setup else []
    starts = [job("start", seed, experiment.setup) for seed in unstarted]
    for action in (require_scratch, new_scratch):  # so that a refusal deletes nothing
        for each in (*starts, *runs):
            action(each.folder)
    print(f"{folder}: {len(missing)} of {len(wanted)} runs to make", flush=True)
    list(sweep(starts, workers))
    for run, seconds in sweep(runs, workers):
        require(origin(None)["code"] == at_start["code"], "The code was edited during the sweep. Run it again.")
        figures = {"cpu_seconds": round(seconds), "curves": _figures(experiment, run.folder)}
        results.add(run.name, made_by(*missing[run.name]), figures)
