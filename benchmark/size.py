"""Large models and many ranks: `python -m benchmark.size`."""

import json
import pickle
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn

import grpo
from benchmark import tiny
from benchmark.measure import RESULTS, ROOT, Results, flags, publish
from benchmark.runs import Row
from common import Meter, Tokenizer, launch, ranks
from common.episodes import Episode, Prompt
from common.models import loader, lora, patches
from common.models.loader import Source
from common.models.planning import plan
from common.policy import Policy, Settings
from common.run.memory import GIB, USABLE, needs

# Qwen2.5: vocabulary, width, feed-forward width, layers, heads, key heads
SIZES = {
    "0.5B": (151_936, 896, 4864, 24, 14, 2),
    "1.5B": (151_936, 1536, 8960, 28, 12, 2),
    "3B": (151_936, 2048, 11008, 36, 16, 2),
    "7B": (152_064, 3584, 18944, 28, 28, 4),
    "14B": (152_064, 5120, 13824, 48, 40, 8),
    "32B": (152_064, 5120, 27648, 64, 40, 8),
}
SETUPS: dict[str, dict[str, Any]] = {
    "One GPU": {},
    "with LoRA": {"adapted": True},
    "with QLoRA": {"adapted": True, "four_bit": True},
    "Eight GPUs, FSDP": {"world": 8, "shards": 8},
    "with LoRA ": {"world": 8, "shards": 8, "adapted": True},
    "with `--cpu-offload`": {"world": 8, "shards": 8, "offload": True},
}
CARDS = {24: 22.5 * GIB, 80: 79 * GIB}  # less than their names say


@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"  # whose loading is measured
    results: Path = RESULTS  # figures that this folder holds already are not made again
    load_as: str | None = None  # what a rank of that measurement runs: "whole" or "sharded"


def _outline(size: str, folder: Path, frozen: bool = False, adapted: bool = False, four_bit: bool = False) -> nn.Module:
    """The model as a policy would hold it, on the meta device."""
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shape = dict(zip(names.split(), SIZES[size], strict=True))
    transformers.Qwen2Config(**shape, tie_word_embeddings=shape["hidden_size"] < 3000).save_pretrained(folder)
    source = Source(str(folder))
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(source.config).requires_grad_(not frozen)
        layers = loader.decoder_layers(model)
        linear = [module for module in layers.modules() if isinstance(module, nn.Linear)]
        lora.attach(model, source, 16 * adapted, None)
        patches.shrink_matrices(model, layers, torch.bfloat16)
        for layer in linear if four_bit else ():
            layer.weight = nn.Parameter(torch.empty(layer.weight.numel() // 2, dtype=torch.uint8), False)
    return model


def memory_table(folder: Path) -> list[list[str]]:
    def cell(size: str, adapted: bool = False, four_bit: bool = False, **where: Any) -> str:
        references = [] if adapted else [_outline(size, folder, frozen=True)]
        model = _outline(size, folder, adapted=adapted, four_bit=four_bit)
        peak = needs(model, references, torch.bfloat16, samples=True, **where).peak
        card = next((f"fits {name}" for name, room in CARDS.items() if peak <= USABLE * room), "**fits neither**")
        return f"{peak / GIB:.1f}, {card}"

    return [[size, *(cell(size, **setup) for setup in SETUPS.values())] for size in SIZES]


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def load_on_this_rank(args: Args) -> None:
    def shard(model: str) -> Policy:
        policy = Policy(Tokenizer(Source(model)), Settings(longest=99, sharded=args.load_as == "sharded"))
        grpo.wrap(policy, [], grpo.Args(parallel="fsdp"))
        return policy

    shard(str(args.results / "tiny"))  # so that imports are not counted
    before = _peak_mib()
    policy = shard(args.model)
    assert policy.fast
    whole, layer = (sum(w.numel() for w in part.parameters()) * 4 / 2**20 for part in (policy, policy.layers[0]))
    figures = {"peak": max(ranks.gather([_peak_mib() - before])), "shard": whole / ranks.world_size(), "layer": layer}
    figures["rest"] = whole - layer * len(policy.layers)
    if ranks.rank() == 0:
        (args.results / "loaded.json").write_text(json.dumps({name: round(x) for name, x in figures.items()}))


def loading(model: str, load_as: str, folder: Path) -> Row:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4"]
    tiny.build("llama", folder / "tiny")
    words = flags(model=model, load_as=load_as, results=folder)
    subprocess.run([*torchrun, "-m", "benchmark.size", *words], cwd=ROOT, check=True)
    return json.loads((folder / "loaded.json").read_text())


def bookkeeping(folder: Path) -> Row:
    """One rank's share of a GRPO step on 64, with a reference, and with the models' passes left out."""
    rng, world, args = random.Random(0), 64, grpo.Args(prompts_per_step=1024, group_size=16, kl_coef=0.04)
    policy = Policy(Tokenizer(Source(tiny.build("llama", folder))), Settings(longest=456, micro_batch_tokens=4296))

    def group() -> list[Episode]:
        prompt = Prompt(rng.choices(range(150_000), k=200), "question " * 100)
        episodes = [Episode(prompt, reward=rng.random(), finished=True) for _ in range(args.group_size)]
        for episode in episodes:
            for token in rng.choices(range(150_000), k=256):
                episode.append(token, -rng.random())
            episode.turns, episode.token_rewards = [{"role": "assistant", "content": "word " * 256}], [0.0] * 256
        return episodes

    messages = [pickle.dumps([e for _ in range(1024 // world) for e in group()]) for _ in range(world)]
    weight = next(policy.parameters())

    def no_pass(batch: Any) -> tuple[torch.Tensor, ...]:
        return (weight.sum() * torch.zeros(len(batch.targets)),) * 2

    def receive(lists: list[Any], _: Any) -> None:
        lists[:] = map(pickle.loads, messages)

    def timed_plan(*arguments: Any) -> list[list[int]]:
        start = time.process_time()
        parts = plan(*arguments)
        seconds["Planning, twice"] += time.process_time() - start
        return parts

    seconds, meter = {"Receiving the episodes": 0.0, "Planning, twice": 0.0}, Meter()
    with (
        patch.object(ranks, "world_size", lambda: world),
        patch("torch.distributed.all_gather_object", receive),
        patch("torch.distributed.all_reduce"),
        patch("common.models.passes.plan", timed_plan),
        patch.object(policy, "forward", no_pass),
    ):
        start = time.process_time()
        episodes: list[Episode] = ranks.gather([])
        seconds["Receiving the episodes"] = time.process_time() - start
        meter.describe(episodes)
        experience = grpo.prepare(policy, policy, None, episodes, args, meter)
        grpo.update(policy, policy, torch.optim.SGD([weight]), experience, args, meter, 1)
        seconds["All that the rank does"] = time.process_time() - start
    return {name: round(x, 2) for name, x in seconds.items()}


def main(args: Args) -> None:
    if args.load_as:
        return load_on_this_rank(args)
    torch.set_num_threads(1)
    results = Results(args.results / "size.json")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        publish(args.results, "memory", ["Model", *map(str.strip, SETUPS)], memory_table(folder / "outline"))
        loads = {way: results.get(way, partial(loading, args.model, way, folder)) for way in ("sharded", "whole")}
        seconds = results.get("bookkeeping", partial(bookkeeping, folder / "tiny"))
    header = ["A rank's shard, MiB", "One layer", "The embeddings", "Peak while loading", "if loaded whole"]
    sizes = [loads["sharded"][name] for name in ("shard", "layer", "rest", "peak")]
    publish(args.results, "loading", header, [[*sizes, loads["whole"]["peak"]]])
    publish(args.results, "bookkeeping", list(seconds), [list(seconds.values())])


if __name__ == "__main__":
    launch(main, Args)
