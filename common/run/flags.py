"""The flags that a script inherits. Each group is declared beside the code that reads it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common import ranks
from common.console import say
from common.data.prompts import DataFlags
from common.errors import require
from common.flags import Flags, NonNegative, Positive, spelled
from common.models.settings import ALL_LINEAR, PolicyFlags
from common.task import TaskFlags


@dataclass(kw_only=True)
class RunFlags(Flags):
    config: str | None = None  # take defaults from a run's config.json, or a TOML or JSON file of flags
    output_dir: str | None = None  # by default a new folder under runs/
    resume: bool = False  # continue from the newest intact checkpoint in --output-dir, if there is one
    save_every: NonNegative[int] = 50  # steps between checkpoints; the last step always has one
    keep_checkpoints: Positive[int] = 2  # how many checkpoints to keep; older ones are deleted
    export_every: NonNegative[int] = 0  # also export the model to models/ every this many steps; 0 never does
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None  # dtype of the export; by default float32
    merge_lora: bool = False  # export the whole model, with the adapter merged in
    eval_every: NonNegative[int] = 20  # steps between evaluations; there is also one at the start and at the end
    track: bool = False  # also log the metrics to Weights & Biases
    profile: bool = False  # write a torch profiler trace of one step

    def __post_init__(self) -> None:
        """Without --lora-targets, a resumed run keeps its targets. A config.json without them means all-linear."""
        if isinstance(self, PolicyFlags) and self.resume and self.lora_rank and not self.lora_targets:
            with suppress(OSError, ValueError, TypeError, AttributeError):  # `Run` reports a config.json that is broken
                earlier = json.loads(Path(f"{self.output_dir}/config.json").expanduser().read_text())
                self.lora_targets: tuple[str, ...] = tuple(earlier.get("lora_targets", ALL_LINEAR))
        super().__post_init__()

    def check(self) -> None:
        super().check()
        require(self.output_dir or not self.resume, "--resume needs the --output-dir of the run.")
        if isinstance(self, PolicyFlags) and not self.lora_rank:
            self.warn_if_set(["lora_alpha"], "there is no --lora-rank")

    def warn_if_set(self, names: Sequence[str], because: str) -> None:
        """For flags that have no effect in this run. One warning names those that differ from their defaults."""
        if given := [spelled(name) for name in names if getattr(self, name) != getattr(type(self), name)]:
            say(f"Warning: no effect from {', '.join(given)}, because {because}.")


@dataclass(kw_only=True)
class OfflineFlags(RunFlags, PolicyFlags, DataFlags):
    """For a script that reads scored completions."""


@dataclass(kw_only=True)
class OnlineFlags(RunFlags, TaskFlags):
    """For a script that samples and scores its own completions."""

    save_rollouts: bool = False  # save all completions to rollouts.jsonl and eval_rollouts.jsonl

    def check(self) -> None:
        super().check()
        if not (self.env or self.tools):
            self.warn_if_set(["max_turns"], "there is no --env and no --tools")


def check_sharding(parallel: str, shard_size: int | None, cpu_offload: bool, load_in_4bit: bool) -> None:
    world = ranks.world_size()
    if parallel == "fsdp":
        require(world % (shard_size or 1) == 0, f"--shard-size must divide the number of ranks, {world}.")
        require(not load_in_4bit, "--load-in-4bit does not work with --parallel fsdp. Use ddp.")
    else:
        require(not cpu_offload, "--cpu-offload needs --parallel fsdp.")
        require(not shard_size, "--shard-size needs --parallel fsdp.")
