"""Decide which rows are decoded next, and which pages of the KV cache each holds. There are no tensors here.

    waiting -> ready -> live -> finished, and perhaps kept for another turn
       ^---------'--------'     pre-empted, when an older row needs a page and none is free

A ready row has all but its last token in the cache, so it can take a finished row's place at no cost.
"""

import math
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from common.fast.paged import PAGE, SCRATCH_PAGE, pages_for


@dataclass(eq=False, slots=True, weakref_slot=True)
class Prefix:
    """The context with which rows begin, such as a group's prompt.

    It is stored so that it ends where a page does. No page then mixes it with one row's tokens, and none is copied.
    """

    ids: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    holders: int = 0  # rows that hold its pages
    length: int = field(init=False)
    gap: int = field(init=False)  # the unused places at the start of its first page

    def __post_init__(self) -> None:
        self.length, self.gap = len(self.ids), -len(self.ids) % PAGE


@dataclass(eq=False, slots=True)
class Row:
    prefix: Prefix
    tokens: list[int] = field(default_factory=list)  # after the prefix
    cached: int = 0  # how many of `tokens` have their keys and values in the cache
    pages: "array[int]" = field(default_factory=lambda: array("q"))  # the prefix's and then its own, or none


@dataclass
class Work:
    """What to compute before the live rows' last tokens, in this order."""

    prefixes: list[Prefix] = field(default_factory=list)
    backlog: list[tuple[Row, int]] = field(default_factory=list)  # a row, and the place of one of its `tokens`


class Scheduler:
    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity  # the most pages in use at once
        self.issued = 0  # pages are numbered in the order of their first use, so the cache can grow with the need
        self.free: list[int] = []
        self.max_live = 0
        self.live: list[Row] = []
        self.ready: deque[Row] = deque()
        self.waiting: deque[Row] = deque()
        self.idle: dict[Row, None] = {}  # waiting or finished rows that hold pages; the last will need them last

    @property
    def busy(self) -> bool:
        return bool(self.live or self.ready or self.waiting)

    @property
    def used(self) -> int:
        return self.issued - len(self.free)

    def submit(self, rows: Sequence[Row], max_live: int) -> None:
        """Start a turn. Rows that were kept from the last one, and are not among these, lose their pages."""
        assert not self.busy
        for row in self.idle.keys() - set(rows):
            self._release(row)
        self.free.sort(reverse=True)
        self.idle = dict.fromkeys(row for row in rows if row.pages)
        self.waiting, self.max_live = deque(rows), max_live

    def finish(self, rows: Sequence[Row], keep: bool = False) -> None:
        """End these live rows' turn. Kept rows hold their pages until those are needed."""
        for row in rows:
            self.live.remove(row)
            if keep:
                self.idle[row] = None
            else:
                self._release(row)

    def schedule(self) -> Work:
        """Bring `live` up to date. The caller does the work, and then computes each live row's last token, if any."""
        work = Work()
        for row in self.live:  # oldest first; a pre-emption shortens the list from its end
            if len(row.tokens) > PAGE * (len(row.pages) - len(row.prefix.pages)):
                self._make_room(row)
        while len(self.live) < self.max_live and (self.ready or self._prepare_wave(work)):
            self.live.append(self.ready.popleft())
        for row in self.live:
            count = len(row.tokens)
            if row.cached < count - 1:
                self._note_backlog(row, work)
            row.cached = count
        return work

    def _missing(self, row: Row) -> int:
        if row.pages:
            return len(row.prefix.pages) + pages_for(len(row.tokens)) - len(row.pages)
        return (0 if row.prefix.pages else pages_for(len(row.prefix.ids))) + pages_for(len(row.tokens))

    def _make_room(self, row: Row) -> None:
        """Give a live row the pages for its new tokens, pre-empting the rows behind it, or else the row itself."""
        while missing := self._missing(row):
            if self.used + missing <= self.capacity:
                row.pages.extend(self._take(missing))
            elif self.idle:
                self._release(self.idle.popitem()[0])
            else:
                youngest = (self.ready or self.live).pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                if youngest is row:
                    return

    def _prepare_wave(self, work: Work) -> bool:
        """Make many rows ready at once, since a prefill for each freed place would cost as much as the decoding."""
        while self.waiting and len(self.ready) < self.max_live and self._fits(self.waiting[0]):
            row = self.waiting.popleft()
            self.idle.pop(row, None)
            if not row.pages:
                if not row.prefix.pages:
                    row.prefix.pages = self._take(pages_for(len(row.prefix.ids)))
                    work.prefixes.append(row.prefix)
                row.pages.extend(row.prefix.pages)
                row.prefix.holders += 1
            row.pages.extend(self._take(self._missing(row)))
            self._note_backlog(row, work)
            self.ready.append(row)
        return bool(self.ready)

    def _fits(self, row: Row) -> bool:
        """Whether there is room, once idle rows release their pages. Each running row keeps a page to grow into."""
        running = len(self.live) + len(self.ready)
        while self.used + self._missing(row) + running > self.capacity:
            last = next((other for other in reversed(self.idle) if other is not row), None)
            if last is None and running:
                return False
            if last is None:
                tokens = len(row.prefix.ids) + len(row.tokens)
                raise MemoryError(f"The KV cache has room for {self.capacity * PAGE} tokens. One episode has {tokens}.")
            del self.idle[last]
            self._release(last)
        return True

    def _note_backlog(self, row: Row, work: Work) -> None:
        """Tokens from an environment, or all those of a row that was pre-empted."""
        last = len(row.tokens) - 1
        if row.cached < last:
            work.backlog += [(row, place) for place in range(row.cached, last)]
            row.cached = last

    def _take(self, count: int) -> list[int]:
        pages = [self.free.pop() for _ in range(min(count, len(self.free)))]
        first = SCRATCH_PAGE + 1 + self.issued
        self.issued += count - len(pages)
        return [*pages, *range(first, SCRATCH_PAGE + 1 + self.issued)]

    def _release(self, row: Row) -> None:
        prefix = row.prefix
        self.free += row.pages[len(prefix.pages) :]
        del row.pages[:]
        row.cached = 0
        prefix.holders -= 1
        if not prefix.holders:
            self.free += prefix.pages
            prefix.pages = []
