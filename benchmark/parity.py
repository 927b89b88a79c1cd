"""Parity under all four scripts, beside a control that only pretrains for longer: `python -m benchmark.parity`."""

import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmark.learning_report import spread
from benchmark.measure import RESULTS, ROOT, Results, publish
from benchmark.plot import Curve, draw
from benchmark.runs import Row, metrics, train
from examples import parity

STEPS, EVERY, PRETRAINING = 40, 5, 600
SAMPLING = {"reward": f"{ROOT}/examples/parity.py:last_word", "max_new_tokens": 20, "eval_greedy": True}
TRAINING = {"steps": STEPS, "prompts_per_step": 16, "learning_rate": 2e-4, "eval_every": EVERY}
FIGURES = {"eval/reward/mean": "Greedy accuracy, held out", "eval/length/mean": "Tokens in a reply"}
NAMES = {"grpo": "GRPO", "rloo": "RLOO", "ppo": "PPO", "gpo": "GPO", "control": "Twice the pretraining"}


@dataclass
class Args:
    seeds: tuple[int, ...] = (0, 1, 2)  # each has its own pretrained model
    results: Path = RESULTS  # runs that this folder holds already are not made again


@cache
def pretrained(scratch: Path, seed: int, steps: int = PRETRAINING) -> Path:
    folder = scratch / f"model-{seed}-{steps}"
    parity.main(folder, seed, steps)
    return folder


def run(name: str, seed: int, scratch: Path) -> Row:
    start = pretrained(scratch, seed)

    def make(script: str, **flags: Any) -> Path:
        defaults = {"model": str(start), "dataset": f"{start}/train.jsonl", "seed": seed, "kl_coef": 0.0}
        return train(script, **defaults | flags, output_dir=tempfile.mkdtemp(dir=scratch))

    def score(model: Path, step: int) -> Row:
        (row,) = metrics(make("grpo", model=str(model), eval_dataset=f"{start}/test.jsonl", steps=0, **SAMPLING))
        return row | {"step": step}

    if name == "control":
        rows = [score(start, 0), score(pretrained(scratch, seed, 2 * PRETRAINING), STEPS)]
    elif name == "gpo":  # on as many completions as the others get, but all from the starting model
        saved = make("grpo", **SAMPLING, **TRAINING | {"learning_rate": 0.0}, save_rollouts=True) / "rollouts.jsonl"
        models = make("gpo", dataset=str(saved), **TRAINING, export_every=EVERY) / "models"
        rows = [score(start, 0), *(score(path, int(path.name[5:])) for path in sorted(models.iterdir()))]
    else:
        rows = metrics(make(name, eval_dataset=f"{start}/test.jsonl", group_size=8, **SAMPLING, **TRAINING))
    return {figure: [[row["step"], round(row[figure], 4)] for row in rows if figure in row] for figure in FIGURES}


def main(args: Args, scratch: Path) -> None:
    torch.set_num_threads(1)
    results = Results(args.results / "learning" / "parity.json", timed=False)
    runs: dict[str, list[dict[str, Curve]]] = {
        label: [results.get(f"{name} {seed}", partial(run, name, seed, scratch)) for seed in args.seeds]
        for name, label in NAMES.items()
    }
    rows = []
    for label, seeds in runs.items():
        accuracy, length = (np.array([seed[figure] for seed in seeds])[..., 1] for figure in FIGURES)
        rows.append([label, *(spread(accuracy[:, i]) for i in (0, -1)), *(spread(length[:, i], 1) for i in (0, -1))])
    publish(args.results, "parity", ["Training", "Accuracy before", "after", "Tokens before", "after"], rows)
    draw(runs, FIGURES, args.results / "parity.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tyro.cli(Args), Path(folder))
