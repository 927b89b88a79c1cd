"""Run one trainer in a fresh process, and measure it."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.lib.files import ROOT, read_jsonl


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def train(command: list[str], folder: Path | None = None) -> dict[str, Any]:
    """Run `python COMMAND` to its end, in FOLDER/run or else in a temporary one. Returns its metrics and peak RSS."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        run = Path(folder or scratch, "run")
        full = [sys.executable, *command, "--output-dir", str(run)]
        first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
        env = os.environ | first_gpu if "benchmark.trl_peer" in command else None  # one TRL process refuses several
        process = subprocess.Popen(full, cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(full)} failed:\n{log.read()[-3000:]}")
        return {"rows": read_jsonl(run / "metrics.jsonl"), "rss_gib": usage.ru_maxrss / 2**20}


def spread(repeats: Any, digits: int) -> str:
    """The mean, with the range if the repeats differ."""
    mean, low, high = (f"{reduce(repeats):.{digits}f}" for reduce in (np.mean, np.min, np.max))
    return mean if low == high else f"{mean} ({low} to {high})"
