"""The ranks (processes) of a run. Without a process group, every function here acts as on a single rank."""

import os
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from common import interrupts
from common.errors import require
from common.interrupts import Interrupted

T = TypeVar("T")
# Ranks wait for the slowest one to finish sampling. That can exceed NCCL's default timeout of ten minutes.
TIMEOUT = timedelta(hours=2)


@cache
def store() -> dist.Store:
    if "RANK" not in os.environ:
        return dist.HashStore()
    shared, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    return dist.PrefixStore(_fresh_prefix(shared, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])), shared)


def _fresh_prefix(shared: dist.Store, rank: int, ranks: int) -> str:
    """Agree on a key prefix that was not used before a restart.

    torchrun keeps its store across restarts, so the store still contains the addresses of dead workers.
    The restart count cannot be the prefix, because each node has its own count.
    """
    mine = uuid.uuid4().hex
    if rank:
        shared.set(f"question/{rank}", mine)
        prefix = shared.get(f"answer/{mine}").decode()
        shared.set(f"{prefix}/heard/{rank}", "yes")
        return prefix
    for other in range(1, ranks):
        while not shared.check([f"{mine}/heard/{other}"]):  # the stored question may come from a dead worker
            shared.set(f"answer/{shared.get(f'question/{other}').decode()}", mine)
            time.sleep(0.002)
    return mine


def start() -> None:
    """Join the ranks that torchrun started, or form a group of one under plain `python`."""
    if dist.is_initialized():
        return
    if torch.cuda.is_available():
        count = torch.cuda.device_count()
        require(device().index < count, f"This node has {count} GPUs. Pass --nproc-per-node {count} to torchrun.")
        torch.cuda.set_device(device())
    # NCCL carries weights and gradients, and gloo carries episodes and metrics.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        store=store(),
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        timeout=TIMEOUT,
    )


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def platform(where: torch.device | None = None) -> str:
    """Which code branches to take, "cuda" or "cpu", for the given device or else this rank's device."""
    return (where or device()).type


def compute_dtype(precision: str) -> torch.dtype:
    if precision == "auto":
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return getattr(torch, precision)


def check_sharding(parallel: str, shard_size: int | None, cpu_offload: bool, load_in_4bit: bool) -> None:
    if parallel == "fsdp":
        require(world_size() % (shard_size or 1) == 0, f"--shard-size must divide the number of ranks, {world_size()}.")
        require(not load_in_4bit, "--load-in-4bit does not work with --parallel fsdp. Use ddp.")
    else:
        require(not cpu_offload, "--cpu-offload needs --parallel fsdp.")
        require(not shard_size, "--shard-size needs --parallel fsdp.")


def mesh(shard_size: int | None = None) -> DeviceMesh:
    """FSDP's device mesh: shard over all ranks, or shard over `shard_size` consecutive ranks and replicate."""
    if shard_size in (None, world_size()):
        return init_device_mesh(device().type, (world_size(),))
    assert shard_size is not None
    grid = torch.arange(world_size()).view(-1, shard_size)
    # init_device_mesh would give these groups torch's default timeout.
    groups: Any = [dist.new_subgroups_by_enumeration(rows.tolist(), TIMEOUT)[0] for rows in (grid.T, grid)]
    return DeviceMesh.from_group(groups, device().type, grid, mesh_dim_names=("replicate", "shard"))


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's slice of the items, which may be empty. `gather` restores their order."""
    return items[len(items) * rank() // world_size() : len(items) * (rank() + 1) // world_size()]


def _exchange(mine: Any) -> list[Any]:
    everyone = [mine] * world_size()
    if world_size() > 1:
        dist.all_gather_object(everyone, mine)
    return everyone


def gather(items: list[T]) -> list[T]:
    """Every rank's items in rank order, on every rank. It raises Interrupted if a rank has left instead."""
    lists = _exchange(items)
    if None in lists:
        raise Interrupted(shared=True)
    return [item for theirs in lists for item in theirs]


def announce_leaving() -> None:
    """This rank has abandoned its work. It tells the others, which wait in `gather` or `stop_if_one_left`."""
    _exchange(None)


def stop_if_one_left() -> None:
    """Wait for all ranks, and raise Interrupted if one has abandoned its work."""
    if None in _exchange(True):
        raise Interrupted(shared=True)


def stop_if_interrupted() -> None:
    """Where the run may stop, leave on all ranks if a signal has reached any. All ranks must call it."""
    if interrupts.is_permitted() and any(gather([interrupts.received])):
        raise Interrupted(shared=True)


def add_up(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def barrier() -> None:
    add_up(torch.zeros(1))


def whole(tensor: Tensor) -> Tensor:
    """The full value of a tensor that may be sharded. All ranks must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
