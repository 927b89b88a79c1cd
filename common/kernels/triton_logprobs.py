"""Triton versions of the two tile functions in `common.kernels.logprobs`. One program handles one row of logits."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


def _interpreted_loop(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start += step


# Triton pipelines only a `for` loop, and under numpy 2.4 its interpreter cannot run a `range` up to a tensor.
loop = _interpreted_loop if triton.knobs.runtime.interpret else tl.range


@triton.jit
def _transform(logit, inner, outer, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The softmax's input, and its derivative with respect to the logit."""
    z = logit.to(tl.float32) * inner
    slope = tl.zeros_like(z) + inner
    if CAPPED:
        tanh = 2 * tl.sigmoid(2 * z) - 1
        z = outer * tanh
        slope = slope * outer * (1 - tanh * tanh)
    return z, slope


@triton.jit
def stats_kernel(  # type: ignore[no-untyped-def]
    logits, stride, width, targets, stats, inner, outer, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)  # row * stride can pass 2^31
    target = tl.load(targets + row)
    peak, total, moment, picked = -1e30, 0.0, 0.0, 0.0
    for start in loop(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        real = columns < width
        z, _ = _transform(tl.load(logits + row * stride + columns, mask=real, other=0.0), inner, outer, CAPPED)
        picked += tl.sum(tl.where(real & (columns == target), z, 0.0))
        z = tl.where(real, z, -1e30)
        higher = tl.maximum(peak, tl.max(z))
        weights, shrink = tl.exp(z - higher), tl.exp(peak - higher)
        moment = shrink * (moment + total * (peak - higher)) + tl.sum(weights * (z - higher))
        total = shrink * total + tl.sum(weights)
        peak = higher
    tl.store(stats + 4 * row, peak)
    tl.store(stats + 4 * row + 1, total)
    tl.store(stats + 4 * row + 2, moment)
    tl.store(stats + 4 * row + 3, picked)


@triton.jit
def gradient_kernel(  # type: ignore[no-untyped-def]
    logits, stride, width, targets, terms, inner, outer, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < width
    peak, log_total = tl.load(terms + 5 * row), tl.load(terms + 5 * row + 1)
    entropy = tl.load(terms + 5 * row + 2)
    grad_logp, grad_entropy = tl.load(terms + 5 * row + 3), tl.load(terms + 5 * row + 4)
    cells = logits + row * stride + columns
    z, slope = _transform(tl.load(cells, mask=real, other=0.0), inner, outer, CAPPED)
    logp = tl.where(real, z - peak - log_total, 0.0)
    grad = tl.where(columns == tl.load(targets + row), grad_logp, 0.0)
    grad -= tl.exp(logp) * (grad_logp + grad_entropy * (logp + entropy))
    tl.store(cells, (grad * slope).to(logits.dtype.element_ty), mask=real)


def tile_stats(logits: Tensor, targets: Tensor, inner: float, outer: float | None) -> Tensor:
    rows, width = logits.shape
    stats = logits.new_empty(rows, 4, dtype=torch.float32)
    stats_kernel[(rows,)](logits, logits.stride(0), width, targets, stats, inner, outer or 0.0, bool(outer), BLOCK)
    return stats


def tile_gradient(logits: Tensor, targets: Tensor, terms: Tensor, inner: float, outer: float | None) -> Tensor:
    rows, width = logits.shape
    grid = (rows, triton.cdiv(width, BLOCK))
    gradient_kernel[grid](logits, logits.stride(0), width, targets, terms, inner, outer or 0.0, bool(outer), BLOCK)
    return logits
