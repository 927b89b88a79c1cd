"""Attention over a paged KV cache: the plain version, and the call to decoding.c. triton/paged.py does the same.

Every query is one token, so a pass may contain the next token of many sequences, or many tokens of one.

Shapes: R tokens, H key heads with Q query heads each, of size D. Keys and values are [pages, H, PAGE, D].
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from common.fast.cpu import native
from common.models.loader import soft_cap

PAGE = 16  # tokens
SCRATCH_PAGE = 0  # for the tokens that pad a pass
COLUMNS = 4
GATHERED = 2**24  # the plain version copies about this many elements of the keys at a time


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


# Its id, its position, how many places into the first page position 0 is, and its sequence's pages in order.
Token = tuple[int, int, int, "array[int]"]
PADDING: Token = (0, 0, 0, array("q", [SCRATCH_PAGE]))


def page_table(tokens: Sequence[Token]) -> Tensor:
    """All that a pass needs to know, in one flat tensor on the CPU, so that one copy takes it to the device.

    Each token has COLUMNS numbers: its id, position and gap, and where in this tensor its pages are listed.
    """
    header: list[int] = []
    lists, previous, start, first = array("q"), None, 0, COLUMNS * len(tokens)
    for token, position, gap, pages in tokens:
        if pages is not previous:
            previous, start = pages, first + len(lists)
            lists += pages
        header += token, position, gap, start
    return torch.frombuffer(array("q", header) + lists, dtype=torch.long)


def columns(table: Tensor, tokens: int) -> tuple[Tensor, ...]:
    """[R] each: ids, positions, gaps, and the starts of the lists of pages."""
    return table[: COLUMNS * tokens].view(tokens, COLUMNS).unbind(1)


def _windowed(table: Tensor, tokens: int, window: int) -> Tensor:
    """The table of sequences that begin where each token's window does."""
    table = table.clone()
    _, positions, gaps, starts = columns(table, tokens)
    passed = (positions + 1 - window).clamp(min=0)
    positions -= passed
    starts += (gaps + passed) // PAGE
    gaps.copy_((gaps + passed) % PAGE)
    return table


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
    """Store k and v [R, H, D] in the cache, and attend from q [R, H * Q, D] to each token's sequence up to itself.

    A token sees only the last `window` tokens. `sinks` [H * Q] are scores that join the softmax and have no value.
    """
    tokens, heads, size = k.shape
    plain = not cap and sinks is None and k.shape == v.shape and q.is_cpu and q.dtype == torch.float32
    if not (plain and size in range(8, 257, 8) and native.library()):
        return reference(q, k, v, keys, values, table, scale, cap, window, sinks)
    if window:
        table = _windowed(table, tokens, window)
    new = [x.contiguous() for x in (q, k, v)]
    out = torch.empty_like(new[0])
    native.call("attend", out, *new, keys, values, table, tokens, heads, q.shape[1] // heads, size // 8, PAGE, scale)
    return out


def reference(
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
    """`attend` in plain torch. It reads whole pages, so their unused places must contain finite numbers."""
    tokens, heads, size = k.shape
    _, positions, gaps, starts = columns(table, tokens)
    own = gaps + positions  # [R] each token's place in its sequence's pages
    page = table[starts + own // PAGE]
    keys[page, :, own % PAGE], values[page, :, own % PAGE] = k, v

    places = torch.arange(pages_for(int(own.max()) + 1) * PAGE, device=q.device)  # [T]
    first = gaps.maximum(own + 1 - window) if window else gaps
    hidden = (places < first[:, None]) | (places > own[:, None])  # [R, T]
    pages = table[starts[:, None] + places[::PAGE].minimum(own[:, None]) // PAGE]  # [R, T / PAGE]
    blocks = pages[:, None] * heads + torch.arange(heads, device=q.device)[:, None]  # [R, H, T / PAGE]
    wide = torch.promote_types(q.dtype, torch.float32)  # scores in bfloat16 are too coarse for large keys

    def part(q: Tensor, blocks: Tensor, hidden: Tensor) -> Tensor:
        def gather(cache: Tensor) -> Tensor:
            return cache.flatten(0, 1).index_select(0, blocks.flatten()).view(len(q), heads, len(places), -1).to(wide)

        scores = q.reshape(len(q), heads, -1, size).to(wide) * scale @ gather(keys).mT  # [R, H, Q, T]
        scores = soft_cap(scores, cap).masked_fill_(hidden[:, None, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, heads, -1, 1).expand(len(q), -1, -1, 1)], dim=3)
        return (scores.softmax(3)[..., : len(places)] @ gather(values)).flatten(1, 2).to(v.dtype)

    count = max(1, GATHERED // (len(places) * heads * size))
    return torch.cat(list(map(part, q.split(count), blocks.split(count), hidden.split(count))))
