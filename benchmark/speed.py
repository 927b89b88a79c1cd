"""plainrl against TRL, one after the other in fresh processes: `python -m benchmark.speed`."""

import math
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmark import logprobs
from benchmark.lib import random_model
from benchmark.lib.files import ROOT, Row, write_jsonl
from benchmark.lib.measure import flags, spread, train
from benchmark.lib.store import Results, StoreFlags, publish
from benchmark.lib.workloads import MODEL, WORKLOADS, prompt_rows, read_gsm8k


@dataclass
class Args(StoreFlags):
    gsm8k: str = "openai/gsm8k"  # hub id, or the path of GSM8K's train.jsonl
    model: str = MODEL  # hub id, folder, or random:qwen2.5-0.5b for that shape with no download
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    trainers: tuple[str, ...] = ("trl", "plainrl")  # any other name is a commit of plainrl
    prompts_per_step: int = 2
    group_size: int = 8
    steps: int = 2  # timed steps in a run; on a GPU they follow one that compiles
    repeats: int = 3  # runs, each with its own prompts and seed
    micro_batches: tuple[int, ...] = (1, 2, 4, 8)  # sizes to try for TRL; with only one, nothing is tuned


def program(trainer: str, script: str, scratch: Path) -> list[str]:
    if trainer == "trl":
        return ["-m", "benchmark.trl_peer", "--script", script]
    if trainer == "plainrl":
        return [f"{script}.py"]
    archive = subprocess.check_output(["git", "archive", trainer, "common", f"{script}.py"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
    return [str(scratch / f"{script}.py")]


@cache
def built(shape: str, gsm8k: str) -> tempfile.TemporaryDirectory[str]:
    """A random model, for all runs of this command."""
    folder = tempfile.TemporaryDirectory()
    random_model.build(shape, (row["question"] + row["answer"] for row in read_gsm8k(gsm8k)), Path(folder.name))
    return folder


def measure(args: Args, name: str, trainer: str, settings: Row) -> Row:
    untimed = int(torch.cuda.is_available() and not settings.get("only_sample"))
    settings = settings | {"steps": settings["steps"] + untimed}
    workload, rows = WORKLOADS[name], read_gsm8k(args.gsm8k)
    with tempfile.TemporaryDirectory() as folder:
        prompts = prompt_rows(rows, workload, settings["steps"] * args.prompts_per_step, settings["seed"])
        inputs = {"model": args.model, "dataset": write_jsonl(Path(folder, "prompts.jsonl"), prompts)}
        if args.model.startswith("random:"):
            inputs["model"] = built(args.model.removeprefix("random:"), args.gsm8k).name
        command = program(trainer, workload.script, Path(folder))
        made = train(command + flags(**inputs, **settings, reward="benchmark/lib/workloads.py:varied"))
    steps = [row for row in made["rows"] if row["step"] > untimed]
    totals = {
        key: round(sum(row[key] for row in steps), 2) for key in ("completion_tokens", "time/step", "time/sample")
    }
    peak = max(row["memory/peak_gib"] for row in steps) if torch.cuda.is_available() else made["rss_gib"]
    return totals | {"peak_gib": round(peak, 3)}


def run(args: Args, results: Results, name: str, trainer: str, label: object, **more: Any) -> Row:
    settings = dict(
        steps=args.steps,
        prompts_per_step=args.prompts_per_step,
        group_size=args.group_size,
        max_new_tokens=WORKLOADS[name].max_new_tokens,
        kl_coef=0.04,
        learning_rate=1e-6,
        seed=0,
    )
    settings |= more
    everything = settings | {"model": args.model, "gsm8k": args.gsm8k}
    return results.get(f"{name} {trainer} {label}", everything, lambda: measure(args, name, trainer, settings))


def tune_trl(args: Args, results: Results, name: str) -> Row:
    """TRL's fastest setting. Each of its two choices changes one phase of a step, and is judged by that phase alone."""

    def training_seconds(size: int) -> float:
        few = replace(args, prompts_per_step=math.ceil(max(args.micro_batches) / args.group_size))
        figures = run(few, results, name, "trl", f"micro-batch {size}", steps=1, micro_batch=size)
        return figures["time/step"] - figures["time/sample"]

    def sampling_rate(continuous: bool) -> float:
        setting = dict(steps=1, micro_batch=1, continuous_batching=continuous, only_sample=True)
        figures = run(args, results, name, "trl", f"continuous batching {continuous}", **setting)
        return figures["completion_tokens"] / figures["time/sample"]

    if len(args.micro_batches) == 1:
        return {"micro_batch": args.micro_batches[0]}
    best = {"micro_batch": min(args.micro_batches, key=training_seconds)}
    if torch.cuda.is_available():  # there, continuous batching would leave TRL's weights in bfloat16 for its training
        return best
    return best | {"continuous_batching": True} if max(False, True, key=sampling_rate) else best


def report(args: Args, runs: dict[tuple[str, str], list[Row]]) -> None:
    headline, detail, rates, peaks = [], [], {}, {}
    for key, repeats in runs.items():
        tokens, seconds, sampling = (
            np.array([run[figure] for run in repeats]) for figure in ("completion_tokens", "time/step", "time/sample")
        )
        rates[key], peaks[key] = tokens / seconds, f"{max(run['peak_gib'] for run in repeats):.2f}"
        phases = [spread(part / repeats[0]["flags"]["steps"], 1) for part in (sampling, seconds - sampling)]
        detail.append([*key, spread(rates[key], 1), *phases, peaks[key]])
    for name in args.workloads:
        theirs, ours = (name, "trl"), (name, "plainrl")
        if theirs in runs and ours in runs:
            speeds = [f"{rates[key].mean():.1f}" for key in (theirs, ours)]
            headline.append([name, *speeds, spread(rates[ours] / rates[theirs], 2), peaks[theirs], peaks[ours]])
    device = "GPU" if "gpu" in repeats[0]["machine"] else "CPU"
    header = [f"Workload, on a {device}", "TRL, tokens/s", "plainrl", "Speed-up (range)", "TRL, peak GiB", "plainrl"]
    publish(args.results, "speed", header, headline)
    header = ["Workload", "Trainer", "Tokens/s", "Sampling, seconds per step", "The rest of the step", "Peak GiB"]
    publish(args.results, "speed-detail", header, detail)


def report_commits(args: Args, runs: dict[tuple[str, str], list[Row]]) -> None:
    """Today's code against each commit among the trainers, repeat by repeat."""

    def rate_and_peak(name: str, trainer: str) -> np.ndarray:
        return np.array([(run["completion_tokens"] / run["time/step"], run["peak_gib"]) for run in runs[name, trainer]])

    rows = []
    for name, trainer in runs:
        if trainer not in ("trl", "plainrl") and "plainrl" in args.trainers:
            ratios = rate_and_peak(name, "plainrl") / rate_and_peak(name, trainer)
            rows.append([name, trainer, *(spread(column, 2) for column in ratios.T)])
    if rows:
        publish(args.results, "speed-commits", ["Workload", "Against", "Ratio of tokens/s", "Ratio of peak GiB"], rows)


def main(args: Args) -> None:
    results, runs = Results(args.results, "speed", args.reprint), defaultdict(list)
    for repeat in range(args.repeats):
        for name in args.workloads:
            for trainer in args.trainers:
                setting = tune_trl(args, results, name) if trainer == "trl" else {}
                runs[name, trainer].append(run(args, results, name, trainer, repeat, seed=repeat, **setting))
    report(args, runs)
    report_commits(args, runs)
    if torch.cuda.is_available():
        logprobs.main(logprobs.Args(results=args.results, reprint=args.reprint))


if __name__ == "__main__":
    main(tyro.cli(Args))
