"""Training runs on real models, scored on held-out prompts: `python -m benchmark.learning`."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmark.measure import RESULTS, ROOT, Results, flags, publish, train

REWARD = "eval/reward/mean"


@dataclass(frozen=True)
class Experiment:
    script: str
    figure: str  # the held-out metric that the table shows
    settings: dict[str, Any]  # all other flags have their defaults


EXPERIMENTS = {
    "grpo": Experiment("grpo", REWARD, {}),
    "rloo": Experiment("rloo", REWARD, {}),
    "ppo": Experiment("ppo", REWARD, {}),
    "gpo": Experiment("gpo", "eval/ranking_accuracy", {}),
    "generous-limit": Experiment("grpo", REWARD, dict(steps=0, max_new_tokens=128, reward="answer")),
    "encoder-decoder": Experiment(
        "ppo",
        REWARD,
        dict(model="google/flan-t5-small", dataset="sentiment", prompt="Continue the review: {prompt} ")
        | dict(steps=20, group_size=4, learning_rate=1e-4),
    ),
    "images": Experiment(
        "grpo",
        REWARD,
        dict(
            model="HuggingFaceTB/SmolVLM-256M-Instruct",
            dataset="PICTURES/train.jsonl",
            eval_dataset="PICTURES/test.jsonl",
        )
        | dict(processor_options='{"do_image_splitting": false, "size": {"longest_edge": 512}}')
        | dict(steps=10, prompts_per_step=4, group_size=6, eval_prompts=50, max_new_tokens=4, reward="finished_answer"),
    ),
    "teacher": Experiment(
        "grpo",
        "eval/teacher_kl",
        dict(teacher="HuggingFaceTB/SmolLM2-360M-Instruct", reward="none", steps=20, group_size=4, eval_prompts=100),
    ),
}


@dataclass
class Args:
    experiments: tuple[str, ...] = tuple(EXPERIMENTS)
    seeds: tuple[int, ...] = (0,)
    results: Path = RESULTS  # runs that this folder holds already are not made again


def run(experiment: Experiment, seed: int) -> dict[str, Any]:
    words = flags(**experiment.settings, seed=seed)
    with tempfile.TemporaryDirectory() as pictures:
        if any("PICTURES" in word for word in words):
            subprocess.run([sys.executable, ROOT / "examples/pictures.py", pictures], check=True)
        launcher = ["-m", "torch.distributed.run", "--standalone", f"{experiment.script}.py"]
        made = train(launcher + [word.replace("PICTURES", pictures) for word in words])
    print(made["output"])
    curves = {
        name: [[row["step"], round(row[name], 4)] for row in made["rows"] if row.get(name) is not None]
        for name in (experiment.figure, REWARD, "eval/truncated", "reward/mean", "kl", "time/step")
    }
    return {
        "flags": words,
        "wall_seconds": round(made["wall"]),
        "peak_gib": round(made["rss_gib"], 2),
        "curves": curves,
    }


def main(args: Args) -> None:
    results = Results(args.results / "learning.json")
    for seed in args.seeds:
        for name in args.experiments:
            results.get(f"{name} {seed}", partial(run, EXPERIMENTS[name], seed))
    rows = []
    for name, experiment in EXPERIMENTS.items():
        if runs := [made for key, made in results.data["runs"].items() if key.split()[0] == name]:
            curves = [made["curves"][experiment.figure] for made in runs]
            before, after = (", ".join(f"{curve[end][1]:.2f}" for curve in curves) for end in (0, -1))
            minutes = f"{np.mean([made['wall_seconds'] for made in runs]) / 60:.1f}"
            steps = curves[0][-1][0]
            rows.append(
                [
                    name,
                    f"`{experiment.script}.py`",
                    f"`{experiment.figure}`",
                    before,
                    after if steps else "",
                    steps,
                    minutes,
                ]
            )
    publish(
        args.results,
        "learning",
        ["Experiment", "Script", "Held-out figure", "Before", "After", "Steps", "Minutes"],
        rows,
    )


if __name__ == "__main__":
    main(tyro.cli(Args))
