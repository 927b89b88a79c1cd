"""How a policy is loaded and run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from common import ranks
from common.console import say
from common.episodes import Episode
from common.errors import require
from common.models.batches import Queue
from common.models.loader import Source

ALL_LINEAR = ("all-linear",)  # peft's choice of targets, which includes experts and routers
# By default a micro-batch has this much room beside the longest prompt, so that completions can share theirs.
DEFAULT_ROOM = {"cpu": 768, "cuda": 4096}


class SpeedUp(Protocol):
    """The fast path, which a script passes in. It changes speed and memory, and no result."""

    def try_to_admit(self, probe: Any, longest: int) -> str | None:
        """Put the probe's model on the fast path, or leave it as it is and say why not."""

    def patch(self, model: PreTrainedModel) -> None:
        """Make the changes that also serve a model on the padded path."""

    def sampler(self, probe: Any, settings: "Settings") -> Any:
        """The `Sampler` for a model that had no obstacle."""

    def queue(self, episodes: Sequence[Episode]) -> Queue:
        """What `batches.padded_queue` gives, for packed rows."""

    def inputs(self, episodes: Sequence[Episode]) -> tuple[dict[str, Any], Tensor]:
        """What `batches.pad` gives, for packed rows."""

    def packed_weights(self, model: PreTrainedModel) -> AbstractContextManager[None]:
        """Store the weights of the sampler's copy in the order that the CPU's matmul kernel reads."""


class Sizes(TypedDict):
    """The fields of `Settings` that a task knows."""

    longest: int
    longest_prompt: int
    many_turns: bool
    images: bool
    reward_bytes: int


@dataclass(kw_only=True)
class Settings:
    # The flags of the same names
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    load_in_4bit: bool = False
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False
    precision: str = "auto"
    compile: bool = False
    temperature: float = 1.0

    # A task's `sizes`
    longest: int  # the most tokens that an episode can have
    longest_prompt: int = 0
    many_turns: bool = False  # whether episodes are sampled again after an environment's answer
    images: bool = True  # whether prompts may have any
    reward_bytes: int = 0  # of reward models, which share the device

    fast_path: SpeedUp | None = None  # without it, the stock model runs on padded rows
    sharded: bool = False  # whether the script will shard `policy.loaded(block)`, for each block
    trains: bool = True  # False if the run only evaluates

    @property
    def budget(self) -> int:
        """The most tokens in a micro-batch. On a GPU, `fit_to_memory` fits the default for training to the card."""
        return self.micro_batch_tokens or self.longest_prompt + DEFAULT_ROOM[ranks.platform()]

    def check_model(self, source: Source, frozen: bool) -> None:
        require(self.lora_rank or not self.lora_targets, "--lora-targets needs --lora-rank.")
        if self.load_in_4bit:
            require(frozen or self.lora_rank, "--load-in-4bit needs --lora-rank: 4-bit weights cannot train.")
            require(not self.compile, "--load-in-4bit does not work with --compile.")
        has_its_own = f"{source.name} is an adapter, and keeps its own targets. Leave out --lora-targets."
        require(not source.adapter or self.lora_targets in ((), ALL_LINEAR), has_its_own)
        if source.quantised:
            already = f"{source.base} is already quantised"
            require(frozen or self.lora_rank, f"{already}, so its weights cannot train. Pass --lora-rank.")
            require(not self.sharded, f"{already}, and cannot be sharded. Use --parallel ddp.")
        rope = getattr(source.text_config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") or source.context
        if rope.get("rope_type") == "longrope" and self.longest > switch:
            say(
                f"Warning: {source.name} rescales its positions in any batch past {switch} tokens, so batching matters."
            )

    def loads_by_layer(self, source: Source, frozen: bool) -> bool:
        """Whether the model will be sharded or rounded, and so should never be whole in float32."""
        rounded = ranks.compute_dtype(self.precision) != torch.float32 and (frozen or self.lora_rank)
        # A stored adapter may change the weights under it as it loads.
        return bool(self.sharded or rounded) and not (source.adapter or source.quantised or self.load_in_4bit)
