"""Keep measured runs with their origin, and write their tables."""

import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmark.lib.files import ROOT, STORED, Row, markdown, read_jsonl, replacing
from common.errors import require


@dataclass(kw_only=True)
class StoreFlags:
    results: Path = Path("runs/benchmark")  # a run in this folder is reused if its code, flags and machine are the same
    reprint: bool = False  # measure nothing, and only report the runs in --results


def machine() -> Row:
    info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
    facts = {
        "cpu": names[0] if names else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    }
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    tuning = {name: os.environ[name] for name in ("LD_PRELOAD", "GLIBC_TUNABLES") if name in os.environ}
    return facts | gpu | tuning | {name: version(name) for name in ("torch", "transformers")}


def origin(flags: Any) -> Row:
    """All that decides a run. `code` is a hash of the source files, so it sees edits that are not committed."""
    patterns = ("*.py", "common/**/*.py", "common/**/*.c", "examples/*.py", "examples/recipes/*", "benchmark/**/*.py")
    source = b"".join(path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return {"flags": flags, "code": hashlib.sha256(source).hexdigest()[:12], "machine": machine()}


class Results:
    """A JSON-lines file of named runs. Lines are only added, and the last one with a name counts."""

    def __init__(self, folder: Path, name: str, reprint: bool = False) -> None:
        self.path, self.reprint = folder / f"{name}.jsonl", reprint
        self.runs = {run["name"]: run for run in read_jsonl(self.path)} if self.path.exists() else {}

    def has(self, name: str, made_by: Row) -> bool:
        return made_by.items() <= self.runs.get(name, {}).items()

    def add(self, name: str, made_by: Row, figures: Row) -> None:
        commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty 2>/dev/null")
        command = shlex.join(["python", *sys.orig_argv[1:]])
        self.runs[name] = {"name": name, "command": command, "commit": commit} | made_by | figures
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(self.runs[name], separators=(",", ":")), file=file)

    def get(self, name: str, flags: Any, make: Callable[[], Row]) -> Row:
        if not self.reprint and not self.has(name, made_by := origin(flags)):
            print("Running", name, flush=True)
            self.add(name, made_by, make())
        return self.stored(name)

    def stored(self, name: str) -> Row:
        if name not in self.runs:
            raise SystemExit(f"{self.path} has no run {name!r} to reprint.")
        return self.runs[name]

    def curves(self, arm: str, seeds: Iterable[int]) -> list[Any]:
        """Each seed's curves. Runs are seeds of one arm only if they had the same code and commands."""
        runs, seed = [self.stored(f"{arm} {seed}") for seed in seeds], rf"(--seed |start-|/{re.escape(arm)}-)\d+"
        kinds = {(run["code"], re.sub(seed, "", str(run["flags"]))) for run in runs}
        fix = "Make them again, without --reprint."
        require(len(kinds) <= 1, f"The seeds of {arm} in {self.path} differ in their code or flags. {fix}")
        return [run["curves"] for run in runs]


def publish(folder: Path, name: str, header: list[str], rows: list[list[Any]]) -> None:
    """Print a table. The stored results go between their markers in the docs, and others into their folder."""
    text = markdown(header, rows)
    print(f"\n{name}\n\n{text}")
    if folder.resolve() != STORED.resolve():
        with replacing(folder / f"{name}.md") as path:
            path.write_text(text)
        return
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), STORED / "README.md"):
        before, marker, rest = page.read_text().partition(f"<!-- table: {name} -->\n")
        if marker:
            page.write_text(before + marker + text + rest[rest.index("<!-- end -->") :])
