"""plainrl against TRL, one after the other in fresh processes: `python -m benchmark.speed`."""

import math
import re
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmark import logprobs, random_model
from benchmark.measure import RESULTS, Results, flags, publish, speed
from benchmark.workloads import MODEL, WORKLOADS, read_gsm8k, write_prompts


@dataclass
class Args:
    gsm8k: str = "openai/gsm8k"  # hub id, or the path of GSM8K's train.jsonl
    model: str = MODEL  # hub id, folder, or random:qwen2.5-0.5b for that shape with no download
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    trainers: tuple[str, ...] = ("trl", "plainrl")
    prompts_per_step: int = 2
    group_size: int = 8
    steps: int = 2  # timed steps in a run, from the first
    repeats: int = 1  # runs, each with its own prompts and seed
    micro_batches: tuple[int, ...] = (1, 2, 4, 8)  # sizes to try for TRL; with only one, nothing is tuned
    results: Path = RESULTS  # runs that this folder holds already are not made again


def run(args: Args, name: str, trainer: str, repeat: int, steps: int, **extra: object) -> dict[str, Any]:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "prompts.jsonl")
        write_prompts(data, read_gsm8k(args.gsm8k), workload, steps * args.prompts_per_step, repeat)
        settings = dict(
            steps=steps,
            prompts_per_step=args.prompts_per_step,
            group_size=args.group_size,
            max_new_tokens=workload.max_new_tokens,
            kl_coef=workload.kl_coef,
            learning_rate=1e-6,
            seed=repeat,
        )
        if trainer == "trl":
            command = ["-m", "benchmark.trl_peer", "--script", workload.script, "--reward", workload.reward]
        else:
            command = [f"{workload.script}.py", "--reward", f"benchmark/workloads.py:{workload.reward}"]
        return speed(command + flags(model=args.model, dataset=data, **settings | extra)) | {"flags": settings | extra}


def tune_trl(args: Args, results: Results, name: str) -> dict[str, Any]:
    """TRL's fastest setting. Each of its two choices changes one phase of a step, and is judged by that phase alone."""
    workload = WORKLOADS[name]

    def training_seconds(size: int) -> float:
        few = replace(args, prompts_per_step=math.ceil(max(args.micro_batches) / args.group_size))
        figures = results.get(f"{name} trl micro-batch {size}", partial(run, few, name, "trl", 0, 1, micro_batch=size))
        return figures["step_seconds"] - figures["sample_seconds"]

    def sampling_rate(continuous: bool) -> float:
        key = f"trl sampling, {workload.worked_examples} examples, {workload.max_new_tokens} tokens, continuous"
        setting = dict(micro_batch=1, continuous_batching=continuous, only_sample=True)
        figures = results.get(f"{key} {continuous}", partial(run, args, name, "trl", 0, 1, **setting))
        return figures["completion_tokens"] / figures["sample_seconds"]

    if len(args.micro_batches) == 1:
        return {"micro_batch": args.micro_batches[0]}
    best = {"micro_batch": min(args.micro_batches, key=training_seconds)}
    return best | {"continuous_batching": True} if max(False, True, key=sampling_rate) else best


def report(args: Args, results: Results) -> None:
    headline, detail = [], []
    for name in WORKLOADS:
        summary = {}
        for trainer in ("trl", "plainrl"):
            runs = [made for key, made in results.data["runs"].items() if re.fullmatch(rf"{name} {trainer} \d+", key)]
            if not runs:
                continue
            steps = [run["flags"]["steps"] for run in runs]
            seconds, sampling = (
                np.dot([run[key] for run in runs], steps) for key in ("step_seconds", "sample_seconds")
            )
            tokens = sum(run["completion_tokens"] for run in runs)
            setting = {key: x for key, x in runs[0]["flags"].items() if key in ("micro_batch", "continuous_batching")}
            split = [f"{value / sum(steps):.1f}" for value in (sampling, seconds - sampling)]
            detail.append([name, " ".join([trainer, *flags(**setting)]), f"{tokens:,}", *split])
            summary[trainer] = tokens / seconds, max(run["peak_gib"] for run in runs)
        if len(summary) == 2:
            (theirs, their_peak), (ours, our_peak) = summary["trl"], summary["plainrl"]
            rates = [f"{theirs:.1f}", f"{ours:.1f}", f"**{ours / theirs:#.3g}×**"]
            headline.append([name, *rates, f"{their_peak:.2f}", f"{our_peak:.2f}"])
    device = "GPU" if "gpu" in results.data["machine"] else "CPU"
    header = [f"Workload, on a {device}", "TRL, tokens/s", "plainrl", "Speed-up", "TRL, peak GiB", "plainrl"]
    publish(args.results, "speed", header, headline)
    header = ["Workload", "Trainer", "Completion tokens", "Sampling, seconds a step", "The rest of the step"]
    publish(args.results, "speed-detail", header, detail)


def main(args: Args, scratch: Path) -> None:
    if args.model.startswith("random:"):
        texts = (row["question"] + row["answer"] for row in read_gsm8k(args.gsm8k))
        args.model = random_model.build(args.model.removeprefix("random:"), texts, scratch)
    results = Results(args.results / "speed.json")
    for repeat in range(args.repeats):
        for name in args.workloads:
            for trainer in args.trainers:
                key = f"{name} {trainer} {repeat}"
                setting = tune_trl(args, results, name) if trainer == "trl" and key not in results.data["runs"] else {}
                results.get(key, partial(run, args, name, trainer, repeat, args.steps, **setting))
    report(args, results)
    if torch.cuda.is_available():
        logprobs.main(logprobs.Args(results=args.results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tyro.cli(Args), Path(folder))
