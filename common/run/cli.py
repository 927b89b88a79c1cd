"""From the command line to `main`, and from a failure to one message."""

import contextlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
import transformers
import tyro

from common import ranks
from common.console import printable, say
from common.errors import UserCodeError, UserError, brief, require
from common.kernels.cpu import heap

T = TypeVar("T")

# Every number must be finite and not negative. These flags are held to more.
POSITIVE = {
    *("prompts_per_step", "group_size", "epochs", "minibatches", "max_turns", "eval_prompts"),
    *("max_prompt_tokens", "max_new_tokens", "micro_batch_tokens", "sample_rows", "shard_size", "keep_checkpoints"),
    *("temperature", "top_p", "lora_alpha", "cispo_cap", "reward_clip", "kl_target", "kl_horizon"),
}
AT_MOST_ONE = {"top_p", "clip_low", "gamma", "gae_lambda"}

OUT_OF_MEMORY = """Out of memory. These flags help, and none of the first four changes the result:
  --micro-batch-tokens        lower it if the failure came in training
  --sample-rows               lower it if it came in sampling
  --activation-checkpointing  holds fewer activations
  --parallel fsdp             shards weights and optimizer state; --cpu-offload moves them off the GPU
  --lora-rank 16              trains an adapter; --load-in-4bit shrinks the model under it
  --kl-coef 0                 builds no reference model"""


def check_flags(flags: dict[str, Any]) -> None:
    """Check the ranges and combinations that mean the same in every script."""
    for name, value in flags.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            flag = "--" + name.replace("_", "-")
            require(math.isfinite(value) and value >= 0, f"{flag} must be finite and not negative, not {value}.")
            require(value > 0 or name not in POSITIVE, f"{flag} must be greater than 0.")
            require(value <= 1 or name not in AT_MOST_ONE, f"{flag} must be at most 1, not {value}.")
    get = flags.get
    fsdp, world = get("parallel") == "fsdp", ranks.world_size()
    require(get("dataset", True), "--dataset needs at least one source.")
    require(fsdp or not get("cpu_offload"), "--cpu-offload needs --parallel fsdp.")
    require(fsdp or not get("shard_size"), "--shard-size needs --parallel fsdp.")
    require(world % (get("shard_size") or 1) == 0, f"--shard-size must divide the number of ranks, {world}.")
    require(
        get("lora_rank") or not get("load_in_4bit"), "--load-in-4bit needs --lora-rank: 4-bit weights cannot train."
    )
    require(not (fsdp and get("load_in_4bit")), "--load-in-4bit does not work with --parallel fsdp. Use ddp.")
    require(not (get("compile") and get("load_in_4bit")), "--load-in-4bit does not work with --compile.")
    require(get("kl_coef") or not get("reference"), "--reference has no effect with --kl-coef 0. Set a coefficient.")
    require(get("output_dir") or not get("resume"), "--resume needs the --output-dir of the run.")
    require(all(get("stop", ())), "--stop takes strings that are not empty.")
    if "minibatches" in flags:
        completions = flags["prompts_per_step"] * flags["group_size"]
        require(
            flags["minibatches"] <= completions, f"--minibatches must not exceed a step's {completions} completions."
        )


def with_flags(flags: dict[str, Any], make: Callable[..., T], *arguments: Any, **more: Any) -> T:
    """Call `make`, and fill each of its keyword-only parameters from the flag of the same name."""
    names = [p.name for p in inspect.signature(make).parameters.values() if p.kind == p.KEYWORD_ONLY]
    return make(*arguments, **{name: flags[name] for name in names if name in flags} | more)


def _fail(message: str) -> NoReturn:
    """Print from whichever rank fails first, and leave without waiting for the rest; torchrun ends them."""
    first = True
    if ranks.world_size() > 1:
        with contextlib.suppress(dist.DistError):
            first = ranks.store().add("failures", 1) == 1
    if first:
        print("\n" + printable(message), file=sys.stderr, flush=True)
    if ranks.world_size() == 1:
        sys.exit(1)
    with contextlib.suppress(dist.DistError):
        # An early exit would have torchrun kill the rank that is still printing.
        if first:
            ranks.store().set("reported", "yes")
        ranks.store().wait(["reported"], timedelta(seconds=10))
    os._exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, UserCodeError) and error.__cause__:
        return "".join(traceback.format_exception(error.__cause__)) + f"error: {error}"
    if isinstance(error, UserError):
        return f"error: {error}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return f"error: {brief(error)}\n{OUT_OF_MEMORY}"
    return "".join(traceback.format_exception(error))


def _rehearsal() -> contextlib.AbstractContextManager[Any]:
    from common.run import rehearsal

    say("This is a rehearsal: the CPU takes the CUDA branches, slowly.")
    return rehearsal.stand_in()


def launch(main: Callable[[T], None], flags: type[T]) -> None:
    """Join the ranks, parse the command line into the dataclass `flags`, and run `main` on it."""
    transformers.utils.logging.disable_progress_bar()
    if ranks.platform() == "cpu":
        heap.retain()
    try:
        ranks.start()
        try:
            args: Any = tyro.cli(flags, console_outputs=ranks.rank() == 0)
        except SystemExit:
            ranks.barrier()  # lets rank 0 finish its message
            raise
        check_flags(asdict(args))
        with _rehearsal() if ranks.REHEARSAL else contextlib.nullcontext():
            main(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        _fail(_describe(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
