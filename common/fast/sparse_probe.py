"""Decide at start-up whether FlexAttention serves a model, by comparing it with the plain kernel."""

import warnings
from collections.abc import Collection
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import ranks
from common.errors import brief
from common.fast.attention import PackedLayout
from common.models.packing import merge


class Attention(NamedTuple):
    """All that a layer's kernel depends on."""

    shapes: tuple[tuple[int, int], ...]  # the heads, and their size, of queries, keys and values
    cap: float | None
    window: bool = False
    sinks: bool = False

    @classmethod
    def of(cls, config: Any) -> "Attention":
        heads = config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        shapes = (heads, size), (key_heads, size), (key_heads, size)
        return cls(shapes, getattr(config, "attn_logit_softcapping", None))


class NotingLayout(PackedLayout):
    """Adds what each layer asks for to `seen`."""

    def __init__(self, ends: Tensor, device: torch.device, seen: set[Attention]) -> None:
        super().__init__(ends, device)
        self.seen = seen

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *scoring: Any, **more: Any) -> Tensor:
        shapes = tuple((x.shape[1], x.shape[3]) for x in (q, k, v))
        self.seen.add(Attention(shapes, scoring[1], "window" in more, "sinks" in more))
        return super().attend(module, q, k, v, *scoring, **more)


def block_sparse_problem(
    config: Any, device: torch.device, dtype: torch.dtype, attentions: Collection[Attention] = ()
) -> str | None:
    """None if the kernels agree for each of `attentions`, or else for the config's heads."""
    generator = torch.Generator().manual_seed(0)
    # Two lengths, since rows change length; with gradients where the kernel has them.
    for attention, tail in product(attentions or [Attention.of(config)], (90, 200)):
        ends = merge([[0] * 70 + [reply] * tail for reply in (1, 2)]).ends
        qkv = [torch.randn(1, len(ends), *shape, generator=generator) for shape in attention.shapes]
        qkv = [x.to(device, dtype).transpose(1, 2).requires_grad_(ranks.platform(device) == "cuda") for x in qkv]
        heads, size = attention.shapes[0]
        window = 150 if attention.window else None
        sinks = torch.linspace(0, 6, heads).to(device) if attention.sinks else None
        results = []
        try:
            for sparse in (True, False):
                layout = PackedLayout(ends, device, sparse)
                with warnings.catch_warnings(action="ignore"):
                    output = layout.attend(nn.Module(), *qkv, size**-0.5, attention.cap, window, sinks)
                gradients = torch.autograd.grad(output.square().sum(), qkv) if output.requires_grad else ()
                results.append([x.float() for x in (output, *gradients)])
        except Exception as error:
            return brief(error, 100)
        if any(not (a - b).norm() <= 0.03 * b.norm() for a, b in zip(*results, strict=True)):
            return "it differs from the plain kernel"
    return None
