"""Run each stage in a process of its own, keep gpu.json up to date, and print a table."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmark.gpu.flags import Args, Stage
from benchmark.lab.store import machine
from benchmark.lib.files import ROOT
from common.console import printable
from common.run import files

TO_REPORT = 5  # seconds of the time limit that are kept for the clean-up and the table
NOT_REHEARSED = [
    "Triton's kernels as compiled code: its interpreter ran them, if it is installed",
    "the paged attention kernel in all but the smallest passes of the scripts: plain torch stood in, for speed",
    "FlexAttention's kernels: plain torch read our block tables and mask in their place",
    "CUDA graphs: a stand-in recorded and replayed the operations",
    "torch.compile: it was switched off",
    "NCCL: two ranks used gloo",
    "cuBLAS, CUDA's attention kernels and autocast rules, pinned memory, and mixed devices in backward passes",
    "every time, and GPU memory",
]


def unusable_gpu() -> str | None:
    """A message, if this machine has an NVIDIA GPU that torch cannot use and that the user did not hide."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    if found.returncode and "mismatch" not in found.stdout:  # only the tool is installed
        return None
    card = found.stdout.strip().partition("\n")[0].replace(", ", ", driver ")
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
    fix = "Update the driver, or install a build of torch for the CUDA version that nvidia-smi shows."
    return f"torch cannot use this machine's GPU ({card}). torch {torch.__version__} {build}. {fix}"


def run_stage(stage: Stage, args: Args, rehearsal: bool, deadline: float) -> Iterator[dict[str, Any]]:
    """Yields the stage's result so far, every second and at its end."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(rehearsal))}
    start = time.monotonic()

    def result(error: str | None) -> dict[str, Any]:
        written = Path(scratch, "checks.json")
        checks = json.loads(written.read_text()) if written.exists() else {}
        passed = not error and all(check["status"] in ("passed", "skipped") for check in checks.values())
        return {"passed": passed, "error": error, "seconds": round(time.monotonic() - start), "checks": checks}

    with tempfile.TemporaryDirectory() as scratch, (args.results / f"{stage}.log").open("w") as log:
        command = [sys.executable, "-u", "-m", "benchmark.gpu.stage", stage, scratch, *args.only]
        # The stage ends itself when its input closes, so not even SIGKILL of this process leaves it running.
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=ROOT, env=env, process_group=0, **streams)
        try:
            while process.poll() is None and (left := deadline - time.monotonic()) > 0:
                yield result("it is still running, or was killed")
                time.sleep(min(left, 1))
            errors = {0: None, None: f"the time limit of {args.time_limit:g} seconds passed (--time-limit)"}
            error = errors.get(process.returncode, f"its process ended with status {process.returncode}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it started
            process.wait()
        yield result(error)


def _details(check: dict[str, Any]) -> str:
    figures = [f"{name} {x:.3g}" if isinstance(x, float) else f"{name} {x}" for name, x in check["figures"].items()]
    return printable(", ".join(figures + [check["reason"]] if "reason" in check else figures))


def table(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in report["machine"].items()), ""]
    lines += ["| Stage | Check | Result | Figures |", "|---|---|---|---|"]
    for stage, result in report["stages"].items():
        for name, check in result["checks"].items():
            lines.append(f"| {stage} | {name} | {check['status']} | {_details(check)} |")
        if result["error"]:
            lines.append(f"| {stage} | the stage | failed | {result['error']} |")
    return "\n".join(lines)


def main(args: Args, started: float) -> None:
    if problem := unusable_gpu():
        sys.exit(f"error: {problem}")
    rehearsal = not torch.cuda.is_available()
    facts = machine() | {"torch": str(torch.__version__), "gpus": torch.cuda.device_count()}
    for name in ("triton", "peft", "trl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    report: dict[str, Any] = {"rehearsal": rehearsal, "machine": facts, "stages": {}}
    report["not_exercised"] = NOT_REHEARSED if rehearsal else []
    args.results.mkdir(parents=True, exist_ok=True)
    for stage in args.stages:
        print(f"{'Rehearsing' if rehearsal else 'Running'} {stage}, into {args.results / stage}.log", flush=True)
        for result in run_stage(stage, args, rehearsal, started + args.time_limit - TO_REPORT):
            report["stages"][stage] = result
            files.draft_of(args.results / "gpu.json").write_text(json.dumps(report, indent=1) + "\n")
            files.publish(args.results / "gpu.json")
    if rehearsal:
        print("\nThis was a rehearsal on the CPU, at toy size. It could not exercise:", *NOT_REHEARSED, sep="\n- ")
    print(f"\n{table(report)}")
    if not all(result["passed"] for result in report["stages"].values()):
        sys.exit(1)
    if not any(result["checks"] for result in report["stages"].values()):
        sys.exit("error: no check of these stages matches --only.")
