"""Tell cheaply whether tensors have changed, or differ between ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def local_values(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded, flattened."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().flatten()


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Sums of each tensor's local values, read as integers. Unlike a float sum, they are the same in any order."""
    sums = {}
    for name, tensor in tensors.items():
        integers = {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.uint8)
        bits = local_values(tensor).view(integers)
        # A sum in the same type makes no copy, but it wraps around, and can then miss that every value was doubled.
        sums[name] = torch.stack([bits.sum(dtype=integers).long(), bits[:1024].sum()]).tolist()
    return sums


@torch.inference_mode(False)  # a shard cannot be detached in the sampler's inference mode
def weight_checksums(model: nn.Module) -> dict[str, list[int]]:
    return checksums(dict(model.named_parameters()))
