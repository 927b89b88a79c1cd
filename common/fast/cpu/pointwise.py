"""Llama's normalisation and gated MLP through pointwise.c."""

from typing import Any

import torch
from torch import Tensor

from common.fast.cpu import linear, native


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    y, (size,) = torch.empty_like(x), weight.shape
    native.call("normalize", x, weight, y, x.numel() // size, size, epsilon)
    return y


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _normalize(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, by_row = torch.empty_like(x), torch.empty_like(x).view(-1, len(weight))
        native.call("normalize_backward", x, weight, grad.contiguous(), grad_x, by_row, *by_row.shape, ctx.epsilon)
        return grad_x, by_row.sum(0), None


def _gate(gates: Tensor, values: Tensor) -> Tensor:
    y = torch.empty_like(gates)
    native.call("gate", gates, values, y, y.numel())
    return y


class _GatedProduct(torch.autograd.Function):
    """The gate and the linear layer after it, whose input is computed again instead of kept."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gates, values, weight)
        return linear.product(_gate(gates, values), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, values, weight = ctx.saved_tensors
        grad_gates, grad_values = torch.empty_like(gates), torch.empty_like(values)
        gated = linear.product(grad, weight.T).contiguous()  # its gradient, until the kernel has run
        native.call("gate_backward", gates, values, gated, grad_gates, grad_values, gates.numel())
        return grad_gates, grad_values, linear.weight_gradient(grad, gated) if ctx.needs_input_grad[2] else None


def norm_forward(norm: Any, x: Tensor) -> Tensor:
    weight = norm.weight
    if torch.compiler.is_compiling() or not linear.applies(x, weight) or x.shape[-1:] != weight.shape:
        return type(norm).forward(norm, x)
    run = _Normalize.apply if torch.is_grad_enabled() else _normalize
    return run(x.contiguous(), weight, float(norm.variance_epsilon))


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    down = mlp.down_proj
    plain = isinstance(down, linear.FastLinear) and down.bias is None  # an adapter is not
    if torch.compiler.is_compiling() or not plain or not linear.applies(x, x):
        return type(mlp).forward(mlp, x)
    gates, values = mlp.gate_proj(x).contiguous(), mlp.up_proj(x).contiguous()
    assert gates.shape == values.shape and gates.dtype == values.dtype == torch.float32
    return _GatedProduct.apply(gates, values, down.weight) if torch.is_grad_enabled() else down(_gate(gates, values))
