"""What a run will need on each device, worked out before any model is moved there."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common import ranks
from common.console import say
from common.models.loader import is_quantised
from common.policy import Policy, Scorer

GIB = 2**30
USABLE = 0.9  # of a device; activations and the KV cache need at least the rest


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    frozen: float  # other models, such as a reference
    sampling: float  # a whole copy of the weights, in the compute type
    peak: float


def _bytes(weights: Iterable[Tensor]) -> float:
    return sum(w.nbytes * 9 / 8 if is_quantised(w) else w.nbytes for w in weights)  # 4 bits come with scales


def needs(
    model: nn.Module,
    frozen: Sequence[nn.Module],
    dtype: torch.dtype,
    *,
    samples: bool,
    world: int = 1,
    shards: int | None = None,
    offload: bool = False,
    reward_bytes: float = 0,
) -> Needs:
    """With AdamW. `shards` is None under DDP. The models may be on the meta device."""
    share = 0 if offload else 1 / (shards or 1)
    weights = share * _bytes(model.parameters())
    gradients = share * _bytes(w for w in model.parameters() if w.requires_grad)
    others = share * _bytes(w for other in frozen for w in other.parameters()) + reward_bytes
    copied = [w for w in model.parameters() if not is_quantised(w) and (share < 1 or w.dtype != dtype)]
    sampling = sum(w.numel() for w in copied) * dtype.itemsize * samples
    keeps_gradients = shards is None and world > 1  # in DDP's buckets; otherwise they are freed for sampling
    passing = gradients + sampling if keeps_gradients else max(gradients, sampling)
    return Needs(weights, gradients, 2 * gradients, others, sampling, weights + 2 * gradients + others + passing)


def device_bytes() -> float:
    """A CPU's memory is divided among the node's ranks."""
    if ranks.device().type == "cuda":
        return torch.cuda.get_device_properties(ranks.device()).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _advice(policy: Policy, need: Needs, shards: int | None, offload: bool, room: float) -> list[str]:
    settings, world = policy.settings, ranks.world_size()
    quantisable = not (settings.load_in_4bit or policy.source.has_experts)
    if shards and need.sampling > room:
        in_4bit = ", or --parallel ddp --lora-rank 16 --load-in-4bit" * quantisable
        return [f"a smaller model{in_4bit}, since sampling holds a whole copy"]
    helps = {
        "--parallel fsdp": not shards and world > 1 and not settings.load_in_4bit,
        "a larger --shard-size": shards and shards < world,
        "--parallel fsdp --cpu-offload": ranks.device().type == "cuda" and not offload and not settings.load_in_4bit,
        "--lora-rank 16": not settings.lora_rank,
        "--load-in-4bit, under LoRA and DDP": quantisable,
        "no second model, such as a reference": need.frozen,
    }
    return [flags for flags, applies in helps.items() if applies] or ["a smaller model"]


def show_memory(
    policy: Policy,
    others: Sequence[Scorer | None],
    parallel: str,
    shard_size: int | None,
    cpu_offload: bool,
    samples: bool = True,
) -> None:
    """Print the needs, and warn if they cannot be met. The arguments are the flags of the same names."""
    world, capacity = ranks.world_size(), device_bytes()
    shards = (shard_size or world) if parallel == "fsdp" else None
    offload = cpu_offload and ranks.device().type == "cuda"
    frozen = [other for other in others if isinstance(other, Policy)]
    need = needs(
        policy,
        frozen,
        policy.dtype,
        samples=samples,
        world=world,
        shards=shards,
        offload=offload,
        reward_bytes=policy.settings.reward_bytes,
    )
    parts = {"weights": need.weights, "gradients": need.gradients, "optimizer": need.optimizer}
    parts |= {"reference and other frozen models": need.frozen, "sampling": need.sampling}
    listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
    cache = 1000 * policy.cache_bytes / 2**20 * samples
    rest = "activations" + (f" and a KV cache of {cache:.0f} MiB for every 1,000 tokens" if cache else "")
    say(f"GiB on each device: {listed}. At once, {need.peak / GIB:.1f} of its {capacity / GIB:.1f}, plus {rest}.")
    if need.peak > USABLE * capacity:
        advice = "; ".join(_advice(policy, need, shards, offload, USABLE * capacity))
        say(f"Warning: that is unlikely to fit. These help: {advice}.")
