"""Ways to see what ran, and how far a result is from the right one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "sym_", "device", "promote_types")
PRODUCTS = ("mm", "addmm", "_grouped_mm", "grouped_mm_fallback")  # with weights; bmm serves attention and rotary


class Operations(TorchDispatchMode):
    """Counts the operations that would launch a kernel, and notes the types in which weights are multiplied."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.product_types: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, operations such as `linear` arrive whole
            result = func.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.launches += not (func.is_view or name.startswith(NO_KERNEL))
        if name in PRODUCTS:
            self.product_types.add(result.dtype)
        return result


def relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The norm of the difference over the norm of `expected`, with all tensors taken as one."""
    ours, theirs = (torch.cat([x.detach().cpu().double().flatten() for x in side]) for side in (actual, expected))
    return float((ours - theirs).norm() / theirs.norm())
