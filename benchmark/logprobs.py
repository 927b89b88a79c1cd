"""The log-probability path alone, forward and backward: `python -m benchmark.logprobs`."""

import json
import resource
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import tyro

from benchmark.lab.measure import spread
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib.command import flags
from benchmark.lib.files import ROOT
from common import ranks
from common.kernels import logprobs


@dataclass
class Args(StoreFlags):
    tokens: int = 8192
    vocabulary: int = 151_936
    hidden: int = 896
    repeats: int = 3  # fresh processes for each method, in turns
    only: str | None = None  # measure one method in this process and print its figures


def measure(args: Args) -> dict[str, float]:
    device, dtype, gpu = ranks.device(), ranks.compute_dtype("auto"), torch.cuda.is_available()
    hidden = torch.randn(args.tokens, args.hidden, device=device, dtype=dtype, requires_grad=True)
    weight = torch.empty(args.vocabulary, args.hidden, device=device, dtype=dtype).normal_(std=0.05).requires_grad_()
    targets = torch.randint(args.vocabulary, (args.tokens,), device=device)

    def peak() -> int:
        return torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def forward() -> torch.Tensor:
        if args.only == "log_softmax":
            return (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None])
        functions = (logprobs.tile_stats, logprobs.tile_gradient) if args.only == "tiles in torch" else None
        return logprobs.from_hidden(hidden, weight, None, targets, functions=functions)[0]

    before = peak()
    for _ in range(3 if gpu else 1):  # on a GPU, the first passes compile and warm up
        weight.grad = hidden.grad = None
        start = time.perf_counter()
        forward().sum().backward()
        if gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "extra_gib": (peak() - before - weight.nbytes) / 2**30}


def in_fresh_process(words: list[str]) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmark.logprobs", *words], cwd=ROOT))


def main(args: Args) -> None:
    results, runs = Results(args.results, "logprobs", args.reprint), defaultdict(list)
    methods = ["log_softmax", "tiles in torch"] + (["tiles in Triton"] if torch.cuda.is_available() else [])
    for repeat, method in product(range(args.repeats), methods):
        words = flags(tokens=args.tokens, vocabulary=args.vocabulary, hidden=args.hidden, only=method)
        runs[method].append(results.get(f"{method} {repeat}", words, partial(in_fresh_process, words)))
    rows = [
        [method, *(spread([run[figure] for run in repeats], 2) for figure in ("seconds", "extra_gib"))]
        for method, repeats in runs.items()
    ]
    publish(args.results, "logprobs", ["Method", "Seconds", "Peak GiB beyond the weights and their gradient"], rows)


if __name__ == "__main__":
    args = tyro.cli(Args)
    print(json.dumps(measure(args))) if args.only else main(args)
