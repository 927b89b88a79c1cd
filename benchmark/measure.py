"""Run one trainer in a fresh process and reduce its metrics to speed and memory figures."""

import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmark" / "results"


def flags(**values: object) -> list[str]:
    """Keyword arguments as a command line."""
    words = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def train(command: list[str], folder: Path | None = None) -> dict[str, Any]:
    """Run `python COMMAND` to its end. Returns its metrics, its wall time and its peak RSS.

    The run's files are kept only if `folder` names a place for them.
    """
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        folder = folder or Path(scratch, "run")
        start = time.perf_counter()
        full = [sys.executable, *command, "--output-dir", str(folder)]
        first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
        env = os.environ | first_gpu if "benchmark.trl_peer" in command else None  # one TRL process refuses several
        process = subprocess.Popen(full, cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(full)} failed:\n{log.read()[-3000:]}")
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {"rows": rows, "wall": wall, "rss_gib": usage.ru_maxrss / 2**20}


def speed(command: list[str]) -> dict[str, float]:
    run = train(command)
    steps = [row for row in run["rows"] if row["step"] > 0]

    def total(key: str) -> float:
        return sum(row.get(key, 0) for row in steps)

    on_gpu = "gpu" in machine()
    figures = {
        "tokens_per_second": total("completion_tokens") / total("time/step"),
        "completion_tokens": total("completion_tokens"),
        "step_seconds": total("time/step") / len(steps),
        "last_step_seconds": steps[-1]["time/step"],
        "sample_seconds": total("time/sample") / len(steps),
        "prepare_seconds": total("time/prepare") / len(steps),
        "constant_groups": total("constant_groups") / len(steps),
        "peak_gib": max(row["memory/peak_gib"] for row in steps) if on_gpu else run["rss_gib"],
        "wall_seconds": run["wall"],
    }
    return {name: round(value, 3) for name, value in figures.items()}


def machine() -> dict[str, Any]:
    import torch

    info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
    facts = {
        "cpu": names[0] if names else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    }
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return facts | gpu | {name: version(name) for name in ("torch", "transformers")}


class Results:
    """A JSON file of named runs. A run that is already in it is not made again.

    Runs whose times are compared must come from one machine. Others may differ, and then name their own.
    """

    def __init__(self, path: Path, timed: bool = True) -> None:
        self.path, self.timed = path, timed
        self.data = json.loads(path.read_text()) if path.exists() else {"machine": machine(), "runs": {}}

    def get(self, name: str, make: Callable[[], Any]) -> Any:
        runs = self.data["runs"]
        if name not in runs:
            elsewhere = self.data["machine"] != machine()
            if elsewhere and self.timed:
                raise SystemExit(f"{self.path} is from another machine or other versions. Pass a new --results folder.")
            print("running", name, flush=True)
            runs[name] = make() | {"machine": machine()} if elsewhere else make()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(run)}" for key, run in runs.items())
            self.path.write_text(f'{{"machine": {json.dumps(self.data["machine"])},\n"runs": {{\n{lines}\n}}}}\n')
        return runs[name]


def publish_text(folder: Path, name: str, text: str) -> None:
    """Print Markdown. The project's own results go between their markers in the docs, and others into their folder."""
    print(f"\n{name}\n\n{text}")
    if folder.resolve() != RESULTS.resolve():
        (folder / f"{name}.md").write_text(text)
        return
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        before, marker, rest = page.read_text().partition(f"<!-- table: {name} -->\n")
        if marker:
            page.write_text(before + marker + text + rest[rest.index("<!-- end -->") :])


def publish(folder: Path, name: str, header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    publish_text(folder, name, "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines))
