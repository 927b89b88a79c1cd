"""Random sequences in a paged cache, and their attention in float64, computed with no pages."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmark.gpu.watch import relative_error
from common import ranks
from common.fast.paged import PAGE, page_table, pages_for


class Pages:
    """Sequences of these lengths, with `group` query heads for each of `heads` key heads. Their last tokens are new."""

    def __init__(self, lengths: Sequence[int], heads: int, group: int, size: int, value_size: int = 0) -> None:
        torch.manual_seed(0)
        self.q = 2 * torch.randn(len(lengths), heads * group, size)
        self.k = [torch.randn(length, heads, size) for length in lengths]
        self.v = [torch.randn(length, heads, value_size or size) for length in lengths]
        gaps = torch.randint(PAGE, (len(lengths),)).tolist()
        counts = [pages_for(gap + length) for gap, length in zip(gaps, lengths, strict=True)]
        lists = (1 + torch.randperm(sum(counts))).split(counts)
        # Every other place holds large numbers, which show if it is read.
        self.cache = [100 * torch.randn(1 + sum(counts), heads, PAGE, x[0].shape[2]) for x in (self.k, self.v)]
        self.tokens = []
        for k, v, gap, pages in zip(self.k, self.v, gaps, lists, strict=True):
            places = gap + torch.arange(len(k) - 1)
            for stored, x in zip(self.cache, (k, v), strict=True):
                stored[pages[places // PAGE], :, places % PAGE] = x[:-1]
            self.tokens.append((0, len(k) - 1, gap, array("q", pages.tolist())))

    def error(
        self,
        attend: Callable[..., Tensor],
        dtype: torch.dtype,
        cap: float | None = None,
        window: int | None = None,
        sinks: bool = False,
    ) -> float:
        """Of a function like `common.fast.paged.attend`."""
        heads, scale = self.q.shape[1], self.q.shape[2] ** -0.5
        sink_scores = torch.linspace(-2, 6, heads).to(dtype)
        expected = []
        for sequence in zip(self.q, self.k, self.v, strict=True):
            q, k, v = (x.to(dtype).double() for x in sequence)
            k, v = (x[-(window or len(x)) :].repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
            scores = torch.einsum("hd,thd->th", q, k) * scale
            weights = (cap * (scores / cap).tanh() if cap else scores).exp()
            total = weights.sum(0) + (sink_scores.double().exp() if sinks else 0)
            expected.append(torch.einsum("th,thd->hd", weights / total, v))

        new = [torch.stack([x[-1] for x in side]) for side in (self.k, self.v)]
        inputs: list[Any] = [x.to(ranks.device(), dtype, copy=True) for x in (self.q, *new, *self.cache)]
        inputs += [page_table(self.tokens).to(ranks.device()), scale, cap, window]
        return relative_error(attend(*inputs, sink_scores.to(ranks.device()) if sinks else None), expected)
