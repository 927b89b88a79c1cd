"""Whether the scripts learn on this card, in its best precision.

A tiny model from random weights must gain 0.4 of held-out reward for digits, in 20 steps of GRPO. Then the four scripts
train on three seeds of parity, and are judged against the stored CPU runs, by the command of `make reproduce`.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import SkipTest

from benchmark.gpu.scripts import SHAPE
from benchmark.gpu.stage import REHEARSAL, best_precision
from benchmark.lab.experiments import SCRIPTS
from benchmark.lab.runs import metrics, train
from benchmark.lib import tiny, workloads
from benchmark.lib.files import write_jsonl
from common.errors import require


def digits(folder: Path, figures: dict[str, Any]) -> None:
    rows = [{"prompt": f"say {i}"} for i in range(100)]
    run = train(
        "grpo",
        model=tiny.build("qwen3", folder / "start", **SHAPE),
        dataset=write_jsonl(folder / "train.jsonl", rows[:60]),
        eval_dataset=write_jsonl(folder / "held_out.jsonl", rows[60:]),
        reward=f"{workloads.__file__}:digits",
        output_dir=str(folder / "run"),
        precision="auto",
        steps=20,
        prompts_per_step=5,
        group_size=6,
        max_new_tokens=4,
        learning_rate=3e-3,
    )
    first, *_, last = metrics(run)
    figures |= {"reward_before": first["eval/reward/mean"], "reward_after": last["eval/reward/mean"]}
    require(figures["reward_after"] > figures["reward_before"] + 0.4, "the held-out reward gained no more than 0.4")


def parity(folder: Path, figures: dict[str, Any]) -> None:
    """A rehearsal takes the CPU's branches here, since the interpreter would need hours."""
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise SkipTest("needs the plot extra")
    figures["precision"] = "float32" if REHEARSAL else best_precision()
    workers = min(os.cpu_count() or 1, 4)  # the model is tiny, so several runs share the card
    words = ["--experiments", *(f"parity:{script}" for script in SCRIPTS), "--seeds", "3", "--workers", str(workers)]
    ended = subprocess.run([sys.executable, "-m", "benchmark.learning", *words, "--results", folder])
    require((folder / "parity-verdict.md").exists(), "the runs could not be made; see the stage's log")
    for line in (folder / "parity-verdict.md").read_text().splitlines()[2:]:
        script, seeds, gain, allowed, verdict = line.strip("| ").split(" | ")
        figures[script] = f"gains {gain} on {seeds} seeds for an allowed {allowed} ({verdict})"
    require(not ended.returncode, "the gains lie outside what the stored runs allow")


CHECKS = {"GRPO from random weights": digits, "the four scripts on parity": parity}
