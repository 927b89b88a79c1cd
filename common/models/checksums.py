"""Tell cheaply whether tensors have changed, or differ between ranks."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local_values(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded, flattened."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().flatten()


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The sum of each tensor's local values, read as integers. Unlike a float sum, it is the same in any order."""
    sums = {}
    for name, tensor in tensors.items():
        integers = {2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.uint8)
        sums[name] = int(local_values(tensor).view(integers).sum(dtype=integers))
    return sums
