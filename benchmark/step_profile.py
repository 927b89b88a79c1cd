"""Where a step of grpo.py spends its time on a CPU: `python -m benchmark.step_profile`."""

import tempfile
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tyro
from torch.profiler import profile, record_function

import grpo
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lab.workloads import MODEL, WORKLOADS
from benchmark.lib.command import flags
from benchmark.lib.files import Row, read_jsonl
from common.errors import require
from common.fast.cpu import linear, native, panels
from common.run.lifecycle import Run

MULTIPLYING, ATTENTION = "Multiplying by the weights", "Attention"


@dataclass
class Args(StoreFlags):
    gsm8k: str = "openai/gsm8k"  # hub id, or the path of GSM8K's train.jsonl
    model: str = MODEL


def matmul_rate(size: int = 2048) -> float:
    """FLOPs a second on two large matrices, by torch or by our kernel, whichever is faster."""
    x, y = torch.randn(2, size, size)
    seconds = [timeit.repeat(partial(multiply, x, y), number=1) for multiply in (torch.mm, linear.product)]
    return 2 * size**3 / min(map(min, seconds))


def part_of(operation: str) -> str:
    if operation in (MULTIPLYING, "aten::mm", "aten::addmm", "mkldnn::_linear_pointwise"):
        return MULTIPLYING
    return ATTENTION if "attention" in operation.lower() else operation


def measure(args: Args) -> Row:
    """The second step of grpo-short. The profiler cannot see our C kernels, so they are labelled and counted here."""
    flops, seconds = Counter[str](), Counter[str]()

    def labelled(part: str, function: Callable[..., Any], count: Callable[..., int]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            flops[part] += count(*arguments)
            with record_function(part):
                return function(*arguments)

        return call

    @contextmanager
    def trace(run: Run, step: int) -> Iterator[None]:
        if step == 1:
            yield
            return
        product = labelled(MULTIPLYING, linear._multiply, lambda x, weight, bias: 2 * x.numel() * len(weight))
        packed = labelled(MULTIPLYING, panels.Panels.__call__, lambda layer, x: 2 * x.numel() * layer.outputs)
        with (
            patch.object(linear, "_multiply", product),
            patch.object(panels.Panels, "__call__", packed),
            patch.object(native, "call", labelled(ATTENTION, native.call, lambda *_: 0)),
            profile() as profiler,
        ):
            yield
        profiles.append(profiler)

    profiles: list[profile] = []
    workload = WORKLOADS["grpo-short"]
    with tempfile.TemporaryDirectory() as folder, patch.object(Run, "trace", trace):
        inputs = {"model": args.model, "dataset": workload.write_rows(args.gsm8k, 4, 0, Path(folder))}
        words = flags(**inputs, **workload.flags, steps=2, prompts_per_step=2, output_dir=f"{folder}/run")
        grpo.main(tyro.cli(grpo.Args, args=words))
        step = read_jsonl(f"{folder}/run/metrics.jsonl")[-1]["time/step"]
    for operation in profiles[0].key_averages():
        seconds[part_of(operation.key)] += operation.self_cpu_time_total / 1e6
    parts = {part: round(value, 2) for part, value in seconds.most_common(4)}
    parts[f"The other {len(seconds) - len(parts)} operations"] = round(seconds.total() - sum(parts.values()), 2)
    return {"seconds": round(step, 2), "parts": parts, "flops": flops[MULTIPLYING], "rate": round(matmul_rate())}


def main(args: Args) -> None:
    require(args.reprint or (linear.ENABLED and not torch.cuda.is_available()), "This needs an x86 CPU and no GPU.")
    results = Results(args.results, "profile", args.reprint)
    run = results.get("grpo-short", {"model": args.model, "gsm8k": args.gsm8k}, partial(measure, args))
    parts = run["parts"] | {"Python, and the profiler itself": run["seconds"] - sum(run["parts"].values())}
    rows = [[part.replace("aten::", "torch's "), f"{x:.1f}", f"{x / run['seconds']:.0%}"] for part, x in parts.items()]
    publish(args.results, "profile", ["Part of the step", "Seconds", "Share"], rows)
    rates = {
        "One large matrix product": run["rate"],
        "The step's products alone": run["flops"] / parts[MULTIPLYING],
        "The whole step": run["flops"] / run["seconds"],
    }
    rows = [[name, f"{rate / 1e9:.0f}", f"{rate / run['rate']:.0%}"] for name, rate in rates.items()]
    publish(args.results, "profile-rate", ["Rate of", "GFLOP/s", "Share"], rows)


if __name__ == "__main__":
    main(tyro.cli(Args))
