"""How a policy is loaded and run."""

from dataclasses import dataclass, fields
from typing import Literal, Protocol, Self

from common.errors import require
from common.flags import Fixed, Flags, NonNegative, Positive

ALL_LINEAR = ("all-linear",)  # peft's choice of targets, which takes in experts and routers


@dataclass(kw_only=True)
class PolicyFlags(Flags):
    lora_rank: Fixed[NonNegative[int]] = 0  # train a LoRA adapter of this rank; 0 trains all weights
    lora_alpha: Fixed[Positive[float | None]] = None  # the adapter is scaled by alpha over rank; by default by 2
    lora_targets: Fixed[tuple[str, ...]] = ()  # names of modules to adapt; by default the linear layers but routers
    load_in_4bit: Fixed[bool] = False  # hold the model under the adapter in 4 bits (QLoRA)
    micro_batch_tokens: Positive[int | None] = None  # in a pass; by default the longest prompt + 4096 (768 on a CPU)
    activation_checkpointing: bool = False  # compute each layer again in the backward pass
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the computation; auto is bfloat16 on a GPU
    fast_path: bool = True  # use packed rows and shared prompts where the model allows
    compile: bool = False  # compile the layers for training

    def check(self) -> None:
        super().check()
        require(self.lora_rank or not self.lora_targets, "--lora-targets needs --lora-rank.")
        if self.load_in_4bit:
            require(self.lora_rank, "--load-in-4bit needs --lora-rank: 4-bit weights cannot train.")
            require(not self.compile, "--load-in-4bit does not work with --compile.")


class Data(Protocol):
    longest: int
    longest_prompt: int
    has_images: bool
    reward_bytes: int


@dataclass(kw_only=True, unsafe_hash=True)
class Settings(PolicyFlags):
    longest: int  # the most tokens that an episode can have
    longest_prompt: int = 0
    many_turns: bool = False  # whether episodes are sampled again after an environment's answer
    images: bool = True  # whether prompts may have any
    reward_bytes: int = 0  # of reward models, which share the device
    sharded: bool = False  # whether the script will shard `policy.loaded(block)`, for each block
    lora_targets: tuple[str, ...] = ALL_LINEAR  # which released forks have
    temperature: float = 1.0
    unread_value: float = 0.0  # what a policy gives for episodes that it is told not to read; released forks count on 0

    @classmethod
    def from_flags(cls, args: PolicyFlags, task: Data, *, temperature: float, sharded: bool = False) -> Self:
        return cls(
            longest=task.longest,
            longest_prompt=task.longest_prompt,
            many_turns=getattr(args, "most_turns", 1) > 1,
            images=task.has_images,
            reward_bytes=task.reward_bytes,
            sharded=sharded,
            temperature=temperature,
            unread_value=float("nan"),  # which cannot pass for data
            **{flag.name: getattr(args, flag.name) for flag in fields(PolicyFlags)},
        )
