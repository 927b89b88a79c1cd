"""Measure a real model, fine-tune it and train it with GRPO, on reasoning-gym: `python -m benchmark.gym`.

These are the commands of the experiment `gym`, and each is printed. After an interruption, the same command goes on.
"""

import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.lab.experiments import EXPERIMENTS, GYM_MODEL, GYM_TASKS, GYM_UNTRAINED, gym_report, gym_setup
from benchmark.lab.reruns import literal
from benchmark.lib.command import launch
from benchmark.lib.curves import read_curves
from benchmark.lib.files import ROOT, markdown
from common.errors import require


@dataclass
class Args:
    task: str = GYM_TASKS[0]  # one of TASKS in examples/gym.py
    seed: int = 10  # of the data and the training; the stored runs have 10 to 14
    results: Path = Path("runs/gym")  # each task gets a folder in this one


def table(folder: Path, seed: int) -> str:
    untrained, trained = (read_curves(folder / f"{name}-{seed}") for name in ("untrained", "grpo"))
    policies = {
        "The best answer that ignores the question": (trained, "constant", 0),
        "Untrained": (untrained, "exact", 0),
        "Fine-tuned": (trained, "exact", 0),
        "Fine-tuned, and then GRPO": (trained, "exact", -1),
    }
    rows = [
        [label, *(f"{curves[f'eval/{test}/reward/{reward}/mean'][when][1]:.3f}" for test in ("test", "harder"))]
        for label, (curves, reward, when) in policies.items()
    ]
    return markdown(["Greedy accuracy", "Held out", "Harder, not trained on"], rows)


def main(args: Args) -> None:
    folder, arms, began = (args.results / args.task).resolve(), EXPERIMENTS["gym"].arms, time.monotonic()
    data, fine_tuning = gym_setup(shlex.quote(args.task))
    stages = {
        "Write the task": ("start", [data]),
        "Score the untrained model": ("untrained", arms["untrained"]),
        "Can RL work on it?": ("report-untrained", gym_report(GYM_UNTRAINED)),
        "Fine-tune on a few demonstrations": ("start", [fine_tuning]),
        "Can RL work now?": ("report-fine-tuned", gym_report(GYM_MODEL)),
        "Train with GRPO": ("grpo", arms["grpo"]),
    }
    for title, (name, commands) in stages.items():
        (command,) = literal(commands, folder, name, args.seed)
        command += " --resume" if "--output-dir" in command else ""
        print(f"\n=== {title}\n{command}\n", flush=True)
        ended = subprocess.run([sys.executable, *shlex.split(command)[1:]], cwd=ROOT)
        require(not ended.returncode, f"That command ended with status {ended.returncode}.")
    print(f"\n{table(folder, args.seed)}\nThat took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
