"""The memory of large models: `python -m benchmark.size`."""

import json
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import grpo
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib import tiny
from benchmark.lib.command import flags
from benchmark.lib.files import ROOT, Row
from common import Tokenizer, launch, ranks
from common.fast.path import FastPath
from common.models import loader, lora, patches
from common.models.loader import Source
from common.models.settings import DEFAULT_ROOM
from common.policy import Policy, Settings
from common.run.memory import (
    GIB,
    USABLE,
    activation_bytes,
    default_micro_batch,
    needs,
    tokens_that_fit,
    with_checkpointing,
)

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
EPISODE = 1280  # tokens: the longest prompt and completion that the default flags allow
LORA_RANK = NARROWER = 16


@dataclass
class Args(StoreFlags):
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"  # whose loading is measured
    load_as: str | None = None  # what a rank of that measurement runs: "whole" or "sharded"


def _config(size: str, narrower: int = 1) -> Any:
    vocabulary, width, feed_forward, layers, heads, key_heads = SIZES[size]
    return transformers.Qwen2Config(
        vocab_size=vocabulary if narrower == 1 else len(tiny.VOCABULARY),
        hidden_size=width // narrower,
        intermediate_size=feed_forward // narrower,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=width < 3000,
    )


def _outline(size: str, folder: Path, frozen: bool = False, adapted: bool = False, four_bit: bool = False) -> nn.Module:
    """The model as a policy would hold it, on the meta device."""
    _config(size).save_pretrained(folder)
    source = Source(str(folder))
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(source.config).requires_grad_(not frozen)
        layers = loader.decoder_layers(model)
        linear = [module for module in layers.modules() if isinstance(module, nn.Linear)]
        lora.attach(model, source, LORA_RANK if adapted else 0, None)
        patches.use_precision(model, layers, torch.bfloat16, shrink=True)
        if four_bit:
            for layer in linear:
                layer.weight = nn.Parameter(torch.empty(layer.weight.numel() // 2, dtype=torch.uint8), False)
    return model


def _token_bytes(size: str, folder: Path, adapted: bool) -> list[float]:
    """A token's activations without and with checkpointing, and its KV cache. All three grow with the widths."""
    transformers.Qwen2ForCausalLM(_config(size, NARROWER)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    settings = Settings(
        fast_path=FastPath(), longest=EPISODE, precision="bfloat16", lora_rank=LORA_RANK // NARROWER if adapted else 0
    )
    policy = Policy(Tokenizer(str(folder)), settings)
    saved = activation_bytes(policy)
    return [NARROWER * x for x in (saved, with_checkpointing(saved, policy), policy.sampler.cache_bytes)]


def memory_table(folder: Path) -> list[list[str]]:
    token_bytes = cache(lambda size, adapted: _token_bytes(size, folder / "narrow", adapted))

    def cell(size: str, adapted: bool = False, four_bit: bool = False, **where: Any) -> str:
        references = [] if adapted else [_outline(size, folder, frozen=True)]
        model = _outline(size, folder, adapted=adapted, four_bit=four_bit)
        need = needs(model, references, torch.bfloat16, samples=True, **where)
        held = f"holds {need.peak / GIB:.1f} GiB"
        plain, checkpointed, cached = token_bytes(size, adapted)
        for (card, room), (mark, per_token) in product(CARDS.items(), {"": plain, "\\*": checkpointed}.items()):
            batch, kept = tokens_that_fit(need, per_token, room), (USABLE * room - need.sampling) / cached
            if min(batch, kept) >= EPISODE:
                batch = default_micro_batch(DEFAULT_ROOM["cuda"], batch)
                return f"**{card} GB**{mark}<br>{held}<br>batch {batch:,}<br>cache {kept / 1000:,.0f}k"
        return f"Neither card<br>{held}"

    return [[size, *(cell(size, **setup) for setup in SETUPS.values())] for size in SIZES]


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def load_on_this_rank(args: Args) -> None:
    def shard(model: str) -> Policy:
        policy = Policy(Tokenizer(model), Settings(fast_path=FastPath(), longest=99, sharded=args.load_as == "sharded"))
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
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
        "4",
    ]
    tiny.build("llama", folder / "tiny")
    words = flags(model=model, load_as=load_as, results=folder)
    subprocess.run([*torchrun, "-m", "benchmark.size", *words], cwd=ROOT, check=True)
    return json.loads((folder / "loaded.json").read_text())


def main(args: Args) -> None:
    if args.load_as:
        return load_on_this_rank(args)
    torch.set_num_threads(1)
    results = Results(args.results, "size", args.reprint)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        publish(args.results, "memory", ["Model", *map(str.strip, SETUPS)], memory_table(folder / "outline"))
        loads = {x: results.get(x, [args.model], partial(loading, args.model, x, folder)) for x in ("sharded", "whole")}
    header = ["A rank's shard, MiB", "One layer", "The embeddings", "Peak while loading", "if loaded whole"]
    sizes = [loads["sharded"][name] for name in ("shard", "layer", "rest", "peak")]
    publish(args.results, "loading", header, [[*sizes, loads["whole"]["peak"]]])


if __name__ == "__main__":
    launch(main, Args)
