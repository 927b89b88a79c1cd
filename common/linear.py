"""Float32 matrix products through oneDNN, which on x86 CPUs can be twice as fast as PyTorch's default."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

ENABLED = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _applies(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return ENABLED and plain and x.numel() > 0


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.plainrl.product(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


@cache
def _register_for_compiling() -> None:
    """The compiler accepts oneDNN's operator only with constant weights, so hide it in one of our own."""

    @torch.library.custom_op("plainrl::product", mutates_args=())
    def operator(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")

    operator.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without autograd."""
    return _onednn(x, weight, bias) if _applies(x, weight) else F.linear(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if needs_x else None,
            product(rows.T, x.reshape(-1, x.shape[-1]).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, packed: Tensor | None) -> Tensor:
    if not _applies(x, weight):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return _Product.apply(x, weight, bias)
    return _onednn(x, weight if packed is None else packed, bias)


class OneDnnLinear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return _forward(x, self.weight, self.bias, self.packed)


class OneDnnConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return _forward(x, self.weight.T, self.bias, self.packed)


def use_onednn(model: nn.Module) -> None:
    """Reroute the model's linear layers. Its parameters and their names stay as they are."""
    _register_for_compiling()
    faster: dict[type, type] = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}
    for module in model.modules():
        if ENABLED and type(module) in faster:
            module.__class__ = faster[type(module)]


@contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """Hold a copy of the weights in oneDNN's own layout, which it would otherwise rebuild for every token."""
    layers = [layer for layer in model.modules() if isinstance(layer, OneDnnLinear | OneDnnConv1D)]
    try:
        for layer in layers:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if _applies(weight, weight):
                layer.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
        yield
    finally:
        for layer in layers:
            layer.packed = None
