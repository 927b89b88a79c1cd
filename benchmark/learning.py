"""Run learning experiments over seeds, then rebuild their tables and plots: `python -m benchmark.learning`."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from benchmark import fluency
from benchmark.experiments import EXPERIMENTS, SENTIMENT_POLICY, Variant, write_data
from benchmark.learning_report import report
from benchmark.measure import RESULTS, Results, flags, train
from common.errors import UserError, require

CURVES = (
    *("eval/reward/mean", "eval/reward/answer/mean", "eval/reward/anywhere/mean", "eval/truncated", "eval/length/mean"),
    *("eval/kl", "eval/teacher_kl", "eval/ranking_accuracy", "eval/loss", "reward/mean", "probability", "time/step"),
)


@dataclass
class Args:
    experiments: tuple[str, ...] = tuple(EXPERIMENTS)  # each as NAME, or as NAME:VARIANT for a part of it
    seeds: int | None = None  # how many; by default each variant's own number
    results: Path = RESULTS  # runs that this folder holds already are not made again


def train_trl(words: list[str], variant: Variant, seed: int, folder: Path) -> dict[str, Any]:
    """TRL trains, and grpo.py evaluates its checkpoints, so that both trainers meet the same examiner."""
    made = train(["-m", "benchmark.trl_peer", "--script", "grpo", *words], folder)
    models = {int(path.name.split("-")[1]): path for path in folder.glob("checkpoint-*")}
    for step, model in sorted((models | {0: variant.settings["model"]}).items()):
        (scores,) = train(["grpo.py", *flags(model=model, steps=0, seed=seed)])["rows"]
        made["rows"].append(scores | {"step": step})
    return made


def run(experiment: str, variant: Variant, seed: int) -> dict[str, Any]:
    words = flags(**variant.settings, seed=seed)
    with tempfile.TemporaryDirectory() as data:
        write_data(experiment, Path(data))
        located, folder = [word.replace("DATA", data) for word in words], Path(data, "run")
        if variant.script == "trl":
            made = train_trl(located, variant, seed, folder)
        else:
            made = train([f"{variant.script}.py", *located], folder)
        text = fluency.judge(str(folder / "model")) if experiment == "sentiment" else {}
    curves = {
        name: [[row["step"], round(row[name], 4)] for row in made["rows"] if row.get(name) is not None]
        for name in CURVES
    }
    figures = {"flags": words, "wall_seconds": round(made["wall"]), "peak_gib": round(made["rss_gib"], 2)}
    return figures | text | {"curves": {name: curve for name, curve in curves.items() if curve}}


def main(args: Args) -> None:
    known = [*EXPERIMENTS, *(f"{name}:{label}" for name, variants in EXPERIMENTS.items() for label in variants)]
    require(set(args.experiments) <= set(known), f"--experiments takes {', '.join(known)}.")
    missing = []
    for name, _, only in (spec.partition(":") for spec in args.experiments):
        results = Results(args.results / "learning" / f"{name}.json")
        for label, variant in EXPERIMENTS[name].items():
            for seed in range(args.seeds or variant.seeds) if only in ("", label) else ():
                if made := results.data["runs"].get(f"{label} {seed}"):
                    same = made["flags"] == flags(**variant.settings, seed=seed)
                    require(same, f"{results.path} has {label} with other flags. Pass a new --results folder.")
                else:
                    missing.append((name, label, seed))
    for name, label, seed in missing:
        results = Results(args.results / "learning" / f"{name}.json", timed=name == "arithmetic")
        if name == "sentiment":
            results.get("untrained", partial(fluency.judge, SENTIMENT_POLICY))
        results.get(f"{label} {seed}", partial(run, name, EXPERIMENTS[name][label], seed))
    report(args.results)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except UserError as error:
        raise SystemExit(error) from None
