"""The edge of a top-p nucleus, found with no sort and no wait for the host.

Floats that are not negative have the order of their bits, so the edge is found four bits at a time: each pass over a
row adds up the probability at or above sixteen candidates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def edge_kernel(probs, stride, width, edges, top_p, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    edge, shift, wanted = 0, 27, 0.0
    while shift > -4:  # the sign's bit is 0, so the last pass has three bits left
        candidates = edge + (tl.arange(0, 16) << tl.maximum(shift, 0))
        sums = tl.full([16, BLOCK], 0.0, tl.float32)
        start = 0
        while start < width:
            columns = start + tl.arange(0, BLOCK)[None, :]
            p = tl.load(probs + row * stride + columns, mask=columns < width, other=0.0)
            sums += tl.where(p.to(tl.int32, bitcast=True) >= candidates[:, None], p, 0.0)
            start += BLOCK
        masses = tl.sum(sums, 1)
        wanted = tl.maximum(wanted, top_p * tl.max(masses))  # the first pass's lowest candidate holds everything
        edge = tl.max(tl.where((masses >= wanted) & (masses > 0), candidates, edge))
        shift -= 4
    tl.store(edges + row, tl.cast(edge, tl.float32, bitcast=True))


def edge(probs: Tensor, top_p: float) -> Tensor:
    """[R, 1] the largest value such that the `probs` [R, V] at or above it hold `top_p` of their row's sum."""
    edges = probs.new_empty(len(probs), 1, dtype=torch.float32)
    edge_kernel[(len(probs),)](probs, probs.stride(0), probs.shape[1], edges, float(top_p), BLOCK, num_warps=8)
    return edges
