"""plainrl against TRL, one after the other in fresh processes: `python -m benchmark.speed`."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmark import logprobs
from benchmark.lab import random_model
from benchmark.lab.measure import spread, train
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lab.workloads import MODEL, WORKLOADS, micro_batches, read_gsm8k, teach_calls
from benchmark.lib.command import flags, launch
from benchmark.lib.files import Row
from common.errors import require


@dataclass
class Args(StoreFlags):
    gsm8k: str = "openai/gsm8k"  # hub id, or the path of GSM8K's train.jsonl
    model: str = MODEL  # hub id, folder, or random:qwen2.5-0.5b for that shape with no download
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    prompts_per_step: tuple[int, ...] = ()  # the sizes to time; by default each workload's own two
    steps: int = 1  # timed steps in a run; they follow one that allocates and compiles
    repeats: int = 1  # runs, each with its own rows and seed
    micro_batches: tuple[int, ...] = ()  # sizes to try for TRL; by default each workload's own


@cache
def prepared(model: str, gsm8k: str, tools: bool) -> tuple[str, tempfile.TemporaryDirectory[str]]:
    """The model to time, and the folder that holds it until the command ends."""
    folder = tempfile.TemporaryDirectory()
    if model.startswith("random:"):
        texts = (row["question"] + row["answer"] for row in read_gsm8k(gsm8k))
        random_model.build(model.removeprefix("random:"), texts, Path(folder.name))
        model = folder.name
    return teach_calls(model, Path(folder.name)) if tools else model, folder


def measure(args: Args, name: str, trainer: str, settings: Row) -> Row:
    """The completion tokens and the seconds of the timed steps, and the process's peak memory."""
    workload, evaluation = WORKLOADS[name], name == "evaluation"
    untimed, steps = (0, 1) if evaluation else (1, settings["steps"] + 1)
    rows = steps * settings["prompts_per_step"]
    with tempfile.TemporaryDirectory() as folder:
        dataset = workload.write_rows(args.gsm8k, rows, settings["seed"], Path(folder))
        model, _ = prepared(settings["model"], args.gsm8k, "tools" in settings)
        settings = settings | {"model": model, "dataset": dataset, "steps": steps}
        if trainer == "trl":
            made = train(["-m", "benchmark.trl_peer", "--script", workload.script, *flags(**settings)], Path(folder))
        else:
            if evaluation:
                settings |= {"steps": 0, "eval_dataset": dataset, "eval_samples": settings["group_size"]}
            made = train([f"{workload.script}.py", *flags(**settings)], Path(folder))
    logged = made["rows"][untimed:]
    if evaluation and trainer != "trl":
        tokens = round(logged[0]["eval/length/mean"] * rows * settings["group_size"])
        logged[0] |= {"completion_tokens": tokens, "time/step": logged[0]["time/eval"]}
    names = [name for name in ("completion_tokens", "time/step", "time/sample") if name in logged[0]]
    totals = {name: round(sum(row[name] for row in logged), 2) for name in names}
    peak = max(row["memory/peak_gib"] for row in logged) if torch.cuda.is_available() else made["rss_gib"]
    return totals | {"peak_gib": round(peak, 3)}


def run(args: Args, results: Results, name: str, trainer: str, size: int, seed: int, own: Row) -> Row:
    """`own` has the settings that only this trainer takes."""
    settings = {"model": args.model} | WORKLOADS[name].flags | own
    settings |= {"steps": args.steps, "prompts_per_step": size, "seed": seed}
    label = " ".join([name, trainer, f"size {size}", f"seed {seed}", *flags(**own)])
    return results.get(label, settings, lambda: measure(args, name, trainer, settings))


def rate(run: Row) -> float:
    return run["completion_tokens"] / run["time/step"]


def sizes(args: Args, name: str) -> tuple[int, ...]:
    return args.prompts_per_step or WORKLOADS[name].sizes


def fastest_for_trl(args: Args, results: Results, name: str) -> Row:
    candidates = WORKLOADS[name].for_trl
    if isinstance(candidates, str):
        return fastest_for_trl(args, results, candidates)
    if args.micro_batches and "micro_batch" in candidates[0]:
        candidates = micro_batches(*args.micro_batches)
    return max(candidates, key=lambda own: rate(run(args, results, name, "trl", sizes(args, name)[0], 0, own)))


def main(args: Args) -> None:
    require({*args.workloads} <= WORKLOADS.keys(), f"The workloads are {', '.join(WORKLOADS)}.")
    results, table, seeds = Results(args.results, "speed", args.reprint), [], range(args.repeats)
    for name in args.workloads:
        for size in sizes(args, name):
            ours = [run(args, results, name, "plainrl", size, seed, {}) for seed in seeds]
            rates, peak = np.array([*map(rate, ours)]), max(each["peak_gib"] for each in ours)
            row = [name, size, f"{rates.mean():.1f}", "", "", f"{peak:.1f}", ""]
            if WORKLOADS[name].for_trl:
                best = fastest_for_trl(args, results, name)
                theirs = [run(args, results, name, "trl", size, seed, best) for seed in seeds]
                their_rates = np.array([*map(rate, theirs)])
                row[3:5] = f"{their_rates.mean():.1f}", spread(rates / their_rates, 1)
                row[6] = f"{max(each['peak_gib'] for each in theirs):.1f}"
            table.append(row)
    header = ["Workload", "Prompts", "plainrl, tokens/s", "TRL", "Speed-up", "plainrl, peak GiB", "TRL"]
    publish(args.results, "speed", header, table)
    if torch.cuda.is_available():
        logprobs.main(logprobs.Args(results=args.results, reprint=args.reprint))


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
