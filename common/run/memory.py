"""What a run will need on each device, and the micro-batch that fits, computed before any model is moved there."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from common import ranks
from common.console import say
from common.episodes import Episode, Prompt
from common.errors import brief
from common.models import patches
from common.models.loader import is_quantised
from common.policy import Policy, Scorer

GIB = 2**30
USABLE = 0.9  # of a device. The rest is for CUDA itself, temporary tensors and fragmentation
TOKEN_STEP, MOST_TOKENS = 256, 16_384  # a default micro-batch is a multiple of the first, and grows to the second
FEWER_WEIGHTS = """\
  --parallel fsdp             shards weights and optimizer state; --cpu-offload moves them off the GPU
  --lora-rank 16              trains an adapter; --load-in-4bit shrinks the model under it
  --kl-coef 0                 builds no reference model
Sampling always keeps a whole copy of the weights. If that copy does not fit, use 4 bits or a smaller model."""


@dataclass(frozen=True)
class Needs:
    """In bytes, without the activations and the KV cache."""

    weights: float
    gradients: float
    optimizer: float
    frozen: float  # other models, such as a reference
    copy: float  # the whole weights in the compute type, for sampling
    training: float  # all that is held at once in training
    sampling: float  # likewise

    @property
    def peak(self) -> float:
        return max(self.training, self.sampling)


def _bytes(weights: Iterable[Tensor]) -> float:
    return sum(w.nbytes * 9 / 8 if is_quantised(w) else w.nbytes for w in weights)  # 4 bits come with scales


def needs(
    model: nn.Module,
    frozen: Sequence[nn.Module],
    dtype: torch.dtype,
    *,
    samples: bool,
    trains: bool = True,
    world: int = 1,
    shards: int | None = None,
    offload: bool = False,
    reward_bytes: float = 0,
) -> Needs:
    """With AdamW. `shards` is None under DDP. The models may be on the meta device."""
    share = 0 if offload else 1 / (shards or 1)  # of each tensor, on this device
    trained = [w for w in model.parameters() if w.requires_grad]
    in_buckets = shards is None and world > 1  # DDP keeps its gradients; otherwise they are freed for sampling
    weights = share * _bytes(model.parameters())
    gradients = share * _bytes(trained) if trains or in_buckets else 0
    optimizer = 2 * gradients if trains else 0
    others = share * _bytes(w for other in frozen for w in other.parameters()) + reward_bytes
    copied = [w for w in model.parameters() if not is_quantised(w) and (share < 1 or w.dtype != dtype)]
    copy = sum(w.numel() for w in copied) * dtype.itemsize if samples else 0

    # Training also stores the largest weight's new gradient, and weights in the compute type.
    temporary = 0
    if trains:
        temporary = max((w.nbytes for w in trained), default=0)
        if shards:  # FSDP's gathered embeddings and output layer
            temporary += 2 * max(w.numel() for w in model.parameters()) * dtype.itemsize
        elif dtype != torch.float32:  # autocast's copies of all trained matrices
            temporary += sum(w.numel() for w in trained) * dtype.itemsize

    held = weights + optimizer + others
    training = held + gradients + temporary
    sampling = held + copy + (gradients if in_buckets else 0)
    return Needs(weights, gradients, optimizer, others, copy, training, sampling)


def activation_bytes(policy: Policy) -> float:
    """What autograd saves for one token of the longest rows. It is measured on a copy whose weights are zeros.

    The tests require it to be within 20% of what a real micro-batch saves.
    """

    @cache  # layers share their stand-ins, so the copy takes the memory of one layer
    def zeros(shape: torch.Size, dtype: torch.dtype, trained: bool) -> nn.Parameter:
        return nn.Parameter(torch.zeros(shape, dtype=dtype, device=ranks.device()), trained)

    copy = patches.with_other_weights(
        policy, lambda w: w if is_quantised(w) else zeros(w.shape, w.dtype, w.requires_grad)
    )

    def saved(rows: int, length: int) -> int:
        sizes: dict[StorageWeakRef, int] = {}

        def note(x: Tensor) -> None:
            sizes[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()

        episodes = [Episode(Prompt([row]), ids=[0] * length, chosen=[True] * length) for row in range(rows)]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            copy(copy._batch(episodes, []))
        return sum(sizes.values())

    def for_a_token(length: int) -> float:
        return (saved(2, length) - saved(1, length)) / length  # the difference leaves out the weights

    longest = max(policy.settings.longest - 1, 1)
    measured = min(longest, 32 if policy.fast else 256)  # recurrent layers work in chunks
    per_token = for_a_token(measured)
    if longest > measured and not policy.fast:
        # Eager attention saves a score for every pair of tokens, so a token's share grows with its row's length.
        growth = (per_token - for_a_token(measured // 2)) / (measured // 2)
        per_token += max(growth, 0) * (longest - measured)
    patches.release(copy)
    return with_checkpointing(per_token, policy) if policy.settings.activation_checkpointing else per_token


def with_checkpointing(per_token: float, policy: Policy) -> float:
    """Each layer then keeps its input in float32. One layer at a time has its activations, and their gradients."""
    layers, width = max(len(policy.blocks()), 1), policy.model.get_input_embeddings().weight.shape[1]
    return 4 * width * layers + 2 * per_token / layers


def tokens_that_fit(need: Needs, per_token: float, capacity: float) -> int:
    return max(int((USABLE * capacity - need.training) / per_token), 0)


def default_micro_batch(usual: int, fitting: int) -> int:
    """Above the `usual` size, it takes only half of the tokens that are estimated to fit."""
    whole, half = (max(tokens - tokens % TOKEN_STEP, TOKEN_STEP) for tokens in (fitting, fitting // 2))
    return max(min(usual, whole), min(half, MOST_TOKENS))


def device_bytes() -> float:
    """A CPU's memory is divided among the node's ranks."""
    if ranks.device().type == "cuda":
        return torch.cuda.get_device_properties(ranks.device()).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _fit_micro_batch(policy: Policy, frozen: list[Policy], need: Needs, capacity: float) -> None:
    settings = policy.settings
    try:
        per_token = activation_bytes(policy)
    except Exception as error:  # a fork's `forward` may need more than a batch
        say(f"Warning: activations are not counted, so the default micro-batch may not fit: {brief(error)}")
        return
    fitting = tokens_that_fit(need, per_token, capacity)
    if not settings.micro_batch_tokens:
        # The frozen models too: in bfloat16, batches of other sizes round differently, which would show in the KL.
        for model in (policy, *frozen):
            model.budget = default_micro_batch(settings.budget, fitting)
    activations = policy.budget * per_token / GIB
    say(f"A micro-batch has up to {policy.budget:,} tokens, with {activations:.1f} GiB of activations.")
    if need.peak > USABLE * capacity:
        return
    if settings.longest - 1 > fitting:
        fix = "Lower" if settings.activation_checkpointing else "Pass --activation-checkpointing, or lower"
        cause = f"an episode can have {settings.longest:,} tokens, and the activations of only {fitting:,} fit"
        say(f"Warning: {cause}. {fix} --max-new-tokens or --max-prompt-tokens.")
    elif (settings.micro_batch_tokens or 0) > fitting:
        say(f"Warning: the activations of only {fitting:,} tokens fit. Lower --micro-batch-tokens, or leave it out.")


def fit_to_memory(
    policy: Policy,
    others: Sequence[Scorer | None],
    parallel: str,
    shard_size: int | None,
    cpu_offload: bool,
    samples: bool = True,
) -> None:
    """Print the needs, and warn if they cannot be met. On a GPU, also fit the default micro-batch to the card.

    That uses the smallest card's total memory, so every rank and every resume gets the same. All ranks must call it.
    The arguments are the flags of the same names.
    """
    world, capacity, settings = ranks.world_size(), min(ranks.gather([device_bytes()])), policy.settings
    shards = (shard_size or world) if parallel == "fsdp" else None
    offload = cpu_offload and ranks.device().type == "cuda"
    frozen = [other for other in others if isinstance(other, Policy)]
    where = {"world": world, "shards": shards, "offload": offload, "reward_bytes": settings.reward_bytes}
    need = needs(policy, frozen, policy.dtype, samples=samples, trains=settings.trains, **where)  # type: ignore[arg-type]
    parts = {"weights": need.weights, "gradients": need.gradients, "optimizer": need.optimizer}
    parts |= {"reference and other frozen models": need.frozen, "sampling": need.copy}
    listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
    say(f"GiB on each device: {listed}. At once, {need.peak / GIB:.1f} of its {capacity / GIB:.1f}, plus activations.")
    if need.peak > USABLE * capacity:
        say(f"Warning: that is unlikely to fit. These flags need less memory for weights:\n{FEWER_WEIGHTS}")
    if ranks.platform() == "cuda":
        if samples and policy.sampler.cache_bytes:
            tokens = max(USABLE * capacity - need.sampling, 0) // policy.sampler.cache_bytes
            say(f"The KV cache has room for about {tokens:,.0f} tokens.")
        if settings.trains:
            _fit_micro_batch(policy, frozen, need, capacity)
