"""Each CUDA kernel against float64, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn

from benchmark.gpu.stage import EXPECT_TRITON
from benchmark.gpu.watch import relative_error
from common import ranks
from common.errors import require
from common.kernels import logprobs
from common.kernels.attention import PackedLayout
from common.models.packing import merge
from common.sampling import graphs

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def _compare(
    ours: Callable[..., Tensor], exact: Callable[..., Tensor], inputs: Sequence[Tensor], precision: str, figures: dict
) -> None:
    """`ours` gets the inputs on the device, and `exact` gets the same rounded values in float64 on the CPU."""
    rounded = [x.to(getattr(torch, precision)) for x in inputs]
    there, here = ([x.to(to).requires_grad_() for x in rounded] for to in (ranks.device(), torch.float64))
    actual, expected = ours(*there), exact(*here)
    upstream = torch.randn(expected.shape)
    gradients = (
        torch.autograd.grad(actual, there, upstream.to(actual)),
        torch.autograd.grad(expected, here, upstream.to(expected)),
    )
    errors = [relative_error([a], [b]) for a, b in ((actual, expected), *zip(*gradients, strict=True))]
    figures |= {"forward_error": errors[0], "backward_error": max(errors[1:])}
    require(all(error <= TOLERANCES[precision] for error in errors), f"an error is over {TOLERANCES[precision]}")


def log_probs(precision: str, cap: float | None, _: Path, figures: dict[str, Any]) -> None:
    if not EXPECT_TRITON:
        raise SkipTest("Triton is not installed")
    from common.kernels.triton import logprobs as kernels

    torch.manual_seed(0)
    tokens, vocabulary = (5, 5003) if ranks.REHEARSAL else (1500, 50_257)  # on a GPU, two tiles
    targets = torch.randint(vocabulary, (tokens,))

    def ours(*inputs: Any) -> Tensor:
        functions = kernels.tile_stats, kernels.tile_gradient
        options: dict[str, Any] = {"temperature": 0.7, "cap": cap, "functions": functions}
        return torch.stack(logprobs.from_hidden(inputs[0], inputs[1], inputs[2], targets.to(ranks.device()), **options))

    def exact(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = hidden @ weight.T + bias
        logps = ((cap * (logits / cap).tanh() if cap else logits) / 0.7).log_softmax(1)
        return torch.stack([logps[range(tokens), targets], -(logps.exp() * logps).sum(1)])

    inputs = torch.randn(tokens, 64), torch.randn(vocabulary, 64) / 8, torch.randn(vocabulary) / 2
    _compare(ours, exact, inputs, precision, figures)


def attention(sparse: bool, precision: str, cap: float | None, _: Path, figures: dict[str, Any]) -> None:
    torch.manual_seed(0)
    # Three replies to one prompt, so that there are whole, partly masked and empty blocks.
    ends = merge([[0] * 200 + [reply] * length for reply, length in ((1, 300), (2, 5), (3, 170))]).ends
    token = torch.arange(len(ends))
    visible = (token <= token[:, None]) & (token[:, None] < ends)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layout = PackedLayout(ends, ranks.device(), block_sparse=sparse)
        return layout.attend(nn.Module(), q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), 1 / 8, cap)

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, dim=2)) / 8
        scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~visible, -torch.inf)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v.repeat_interleave(2, dim=2))

    _compare(ours, exact, [torch.randn(1, len(ends), heads, 64) for heads in (4, 2, 2)], precision, figures)


def graph(_: Path, figures: dict[str, Any]) -> None:
    """A step that reads the device from the host falls back, and the next capture still works."""
    x = torch.ones(4, device=ranks.device())
    reading, plain = (lambda: x * x.sum().item()), (lambda: x * x.sum())
    steps = [graphs.replayable(step, nn.Module()) for step in (reading, plain)]
    require(steps[0] is reading, "a step with a host read was captured")
    require(steps[1] is not plain, "a plain step was not captured")
    x.fill_(2)
    require([step().tolist() for step in steps] == [[16] * 4] * 2, "a step missed its new input")


KERNELS: dict[str, Callable[..., None]] = {
    "Triton log-probs": log_probs,
    "FlexAttention": partial(attention, True),
}
CHECKS: dict[str, Callable[..., None]] = {
    f"{name}, {precision}{', capped' if cap else ''}": partial(kernel, precision, cap)
    for (name, kernel), precision, cap in product(KERNELS.items(), TOLERANCES, (None, 2.0))
}
CHECKS |= {"plain attention, bfloat16": partial(attention, False, "bfloat16", None), "CUDA graph": graph}
