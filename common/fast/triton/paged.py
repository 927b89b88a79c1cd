"""`common.fast.paged.attend` in three launches, whose grids depend on the number of tokens alone.

One stores the new keys and values. In the second, a program reads one key head of one token's sequence for all the
query heads that share it. If that is too few programs to fill the GPU, each sequence is split among several. The third
merges the splits. Keys and values keep their type, and every sum is float32.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.fast import paged
from common.kernels.triton_logprobs import loop

PAGE, COLUMNS = tl.constexpr(paged.PAGE), tl.constexpr(paged.COLUMNS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BLOCK = 1024  # elements for a program that only moves or merges them
MAX_SPLITS = 32


@triton.jit
def _locate(table, token):  # type: ignore[no-untyped-def]
    """The places of the sequence's first token and of this one, and the list of its pages."""
    gap = tl.load(table + token * COLUMNS + 2).to(tl.int32)
    position = tl.load(table + token * COLUMNS + 1).to(tl.int32)
    return gap, gap + position, table + tl.load(table + token * COLUMNS + 3)


@triton.jit
def _store(new, stored, token, page, offset, cells, H: tl.constexpr, D: tl.constexpr):  # type: ignore[no-untyped-def]
    real = cells < H * D
    target = stored + ((page * H + cells // D) * PAGE + offset) * D + cells % D
    tl.store(target, tl.load(new + token * H * D + cells, mask=real), mask=real)


@triton.jit
def store_kernel(  # type: ignore[no-untyped-def]
    k, v, keys, values, table, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    cells = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, own, pages = _locate(table, token)
    page = tl.load(pages + own // PAGE)
    _store(k, keys, token, page, own % PAGE, cells, H, DK)
    _store(v, values, token, page, own % PAGE, cells, H, DV)


@triton.jit
def _dot(a, b):  # type: ignore[no-untyped-def]
    if INTERPRETED:  # the interpreter's product of bfloat16 is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="tf32x3")  # for float32: nearly as exact as "ieee", in fewer registers


@triton.jit
def attend_kernel(  # type: ignore[no-untyped-def]
    q,
    keys,
    values,
    table,
    parts,
    log_totals,
    scale,
    cap,
    CAPPED: tl.constexpr,
    WINDOW: tl.constexpr,
    H: tl.constexpr,
    Q: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    TILE: tl.constexpr,
):
    token, head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, own, pages = _locate(table, token)
    if WINDOW:
        first = tl.maximum(first, own + 1 - WINDOW)
    share = ((own - first) // (splits * TILE) + 1) * TILE
    start = first + split * share
    stop = tl.minimum(start + share, own + 1)

    group, dk, dv = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    queries, asked = (token * H + head) * Q + group, group < Q
    query = tl.load(q + queries[:, None] * DK + dk, mask=asked[:, None] & (dk < DK), other=0.0)
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.full([BLOCK_Q], 1e-30, tl.float32)  # not 0, so that an empty split can be divided by it
    mixed = tl.full([BLOCK_Q, BLOCK_V], 0.0, tl.float32)
    for tile in loop(start, stop, TILE):
        places = tile + tl.arange(0, TILE)
        real = places < stop
        page = tl.load(pages + places // PAGE, mask=real, other=0)
        cells = ((page * H + head) * PAGE + places % PAGE)[:, None]
        key = tl.load(keys + cells * DK + dk, mask=real[:, None] & (dk < DK), other=0.0)
        value = tl.load(values + cells * DV + dv, mask=real[:, None] & (dv < DV), other=0.0)
        scores = _dot(query, tl.trans(key)) * scale  # [BLOCK_Q, TILE]
        if CAPPED:
            scores = cap * (2 / (1 + tl.exp(-2 * scores / cap)) - 1)
        scores = tl.where(real[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = shrink * total + tl.sum(weights, 1)
        mixed = shrink[:, None] * mixed + _dot(weights.to(value.dtype), value)
        peak = higher
    results = queries * splits + split
    tl.store(log_totals + results, peak + tl.log(total), mask=asked)
    tl.store(parts + results[:, None] * DV + dv, mixed / total[:, None], mask=asked[:, None] & (dv < DV))


@triton.jit(do_not_specialize=["count"])
def merge_kernel(  # type: ignore[no-untyped-def]
    parts,
    log_totals,
    sinks,
    out,
    count,
    SINKS: tl.constexpr,
    SPLITS: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    queries = tl.program_id(0).to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    real, dv = (queries < count)[:, None], tl.arange(0, BLOCK_V)
    results = queries[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    logs = tl.load(log_totals + results, mask=real, other=0.0)  # [BLOCK_Q, SPLITS]
    peak = tl.max(logs, 1)
    weights = tl.exp(logs - peak[:, None])
    total = tl.sum(weights, 1)
    if SINKS:  # their number
        total += tl.exp(tl.load(sinks + queries % SINKS).to(tl.float32) - peak)
    cells = parts + results[:, :, None] * DV + dv[None, None, :]
    mixed = tl.load(cells, mask=real[:, :, None] & (dv < DV)[None, None, :], other=0.0)
    merged = tl.sum(weights[:, :, None] * mixed, 1) / total[:, None]
    tl.store(out + queries[:, None] * DV + dv[None, :], merged, mask=real & (dv < DV)[None, :])


@cache
def _wanted_programs(device: torch.device) -> int:
    return 8 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # the least that `tl.dot` takes


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    q, k, v = (x.contiguous() for x in (q, k, v))
    (tokens, heads, key_size), queries, value_size = k.shape, q.shape[1], v.shape[2]
    sizes = {"H": heads, "DK": key_size, "DV": value_size}
    chunks = triton.cdiv(heads * max(key_size, value_size), BLOCK)
    store_kernel[tokens, chunks](k, v, keys, values, table, **sizes, BLOCK=BLOCK)

    splits = min(MAX_SPLITS, triton.next_power_of_2(max(1, _wanted_programs(q.device) // (tokens * heads))))
    parts = q.new_empty(tokens, queries, splits, value_size, dtype=torch.float32)
    log_totals = q.new_empty(tokens, queries, splits, dtype=torch.float32)
    block_k, block_v = _block(key_size), _block(value_size)
    # Tokens that are read at a time: as many as leave the keys and values in registers.
    tile = min(64, max(16, 2**15 // (max(block_k, block_v) * q.element_size() ** 2)))
    blocks = {"BLOCK_Q": _block(queries // heads), "BLOCK_K": block_k, "BLOCK_V": block_v, "TILE": tile}
    scores = float(scale), float(cap or 1), bool(cap), window or 0
    warps = 8 if max(block_k, block_v) > 256 else 4  # even the smallest tile of such heads would spill from 4
    stages = 1 if warps == 8 and q.dtype == torch.float32 else 3  # pipelined, they outgrow a 4090's shared memory
    launch = {"num_warps": warps, "num_stages": stages}
    attend_kernel[tokens, heads, splits](
        q, keys, values, table, parts, log_totals, *scores, Q=queries // heads, **sizes, **blocks, **launch
    )

    out = q.new_empty(tokens, queries, value_size)
    count, together = tokens * queries, max(1, BLOCK // (splits * block_v))
    shapes = 0 if sinks is None else queries, splits, value_size, together, block_v
    merge_kernel[(triton.cdiv(count, together),)](parts, log_totals, sinks, out, count, *shapes)
    return out
