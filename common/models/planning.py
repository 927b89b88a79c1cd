"""Split episodes into micro-batches under a token budget, as many for each rank and of like cost.

Every rank plans the whole step, so nothing here may take time for each token.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from common.episodes import Episode
from common.models.packing import shared_length

# At about this length, a token's attention costs as much as its linear layers.
ATTENTION_LENGTH = 24576


class _Sums:
    """The size of a micro-batch from `first` up to `stop`: factor[first] * (extra[first] + sum(each[first:stop]))."""

    def __init__(self, each: np.ndarray, extra: np.ndarray, factor: np.ndarray) -> None:
        self.running = np.append(0, each.cumsum())
        self.origin, self.factor = self.running[:-1] - extra, factor

    def between(self, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return self.factor[first] * (self.running[stop] - self.origin[first])

    def furthest(self, limit: float) -> np.ndarray:
        """For each first, the last stop within the limit."""
        return self.running.searchsorted(self.origin + limit / self.factor, side="right") - 1


@dataclass
class _Queue:
    """Episodes in the order in which micro-batches take them."""

    order: list[int]
    group_starts: np.ndarray  # for each place, the first of those that should stay with it
    tokens: _Sums
    costs: _Sums


class _MicroBatch(NamedTuple):
    cost: float
    first: int
    stop: int


def _token_costs(lengths: np.ndarray) -> np.ndarray:
    return 1 + lengths / ATTENTION_LENGTH


def _shared_tokens(prompts: Sequence[list[int]], replies: Sequence[Sequence[int]]) -> int:
    if prompts[0] is prompts[1]:
        return len(prompts[0]) + shared_length(*replies)
    return shared_length([*prompts[0], *replies[0]], [*prompts[1], *replies[1]])


def _packed_queue(episodes: Sequence[Episode]) -> _Queue:
    """Sorted by their tokens, so that each episode follows the one with which it shares the most."""
    distinct = {id(episode.prompt): episode.prompt for episode in episodes}
    as_lists = {key: list(prompt.ids) for key, prompt in distinct.items()}
    prompts = [as_lists[id(episode.prompt)] for episode in episodes]
    replies = [array("i", episode.peek("ids")) for episode in episodes]
    order = sorted(sorted(range(len(episodes)), key=replies.__getitem__), key=prompts.__getitem__)

    rows = np.array([len(prompts[i]) + len(replies[i]) - 1 for i in order])  # the last token predicts nothing
    shared = [_shared_tokens((prompts[i], prompts[j]), (replies[i], replies[j])) for i, j in pairwise(order)]
    new = rows - np.append(0, np.minimum(shared, rows[:-1]))
    # Replies that share tokens still need a prediction for each, so those count too.
    added = np.maximum(new, [episodes[i].length for i in order])
    begins_group = [True, *(prompts[i] is not prompts[j] and prompts[i] != prompts[j] for i, j in pairwise(order))]
    group_starts = np.maximum.accumulate(np.arange(len(order)) * begins_group)
    # The first of a micro-batch shares nothing.
    ones = np.ones(len(order))
    tokens, costs = (_Sums(added * price, (rows - added) * price, ones) for price in (ones, _token_costs(rows + 1)))
    return _Queue(order, group_starts, tokens, costs)


def _padded_queue(episodes: Sequence[Episode], encoder: bool) -> _Queue:
    """Longest first. Every row is as wide as the widest that may follow the first of its micro-batch."""
    prompts = np.array([len(episode.prompt.ids) for episode in episodes])
    replies = np.array([len(episode.peek("ids")) for episode in episodes])
    lengths = prompts + replies
    order = (-lengths).argsort(kind="stable")
    sides = (prompts, replies) if encoder else (lengths - 1,)
    widths = np.sum([np.maximum.accumulate(side[order][::-1])[::-1] for side in sides], axis=0).clip(min=1)
    zeros = np.zeros(len(order))
    tokens, costs = (_Sums(price, zeros, widths) for price in (zeros + 1, _token_costs(lengths[order])))
    return _Queue(order.tolist(), np.arange(len(order)), tokens, costs)


def _fill(queue: _Queue, budget: int, max_cost: float) -> list[_MicroBatch]:
    """Fill micro-batches in order, each up to `budget` tokens and `max_cost`."""
    firsts = np.arange(len(queue.order))
    stops = np.minimum(queue.tokens.furthest(budget), queue.costs.furthest(max_cost)).clip(min=firsts + 1)
    # Splitting a group computes its prompt twice, so one that does not fit here starts a new micro-batch.
    group_starts = np.append(queue.group_starts, len(firsts))[stops]
    stops = np.where(group_starts > firsts, group_starts, stops)
    edges = [0]
    while edges[-1] < len(firsts):
        edges.append(int(stops[edges[-1]]))
    costs = queue.costs.between(np.array(edges[:-1]), np.array(edges[1:]))
    return list(map(_MicroBatch, costs.tolist(), edges, edges[1:]))


def plan(episodes: Sequence[Episode], budget: int, ranks: int, packed: bool, encoder: bool = False) -> list[list[int]]:
    """Indices of episodes, one list a micro-batch; rank r takes every `ranks`-th from the r-th.

    No micro-batch passes the budget, except a single episode that is longer by itself. Empty lists bring
    the count up to a multiple of `ranks`.
    """
    if not episodes:
        return [[]] * ranks
    queue = _packed_queue(episodes) if packed else _padded_queue(episodes, encoder)
    batches = _fill(queue, budget, math.inf)
    count = math.ceil(len(batches) / ranks) * ranks
    if ranks > 1:
        # Ranks wait for one another, so bisect for the lowest limit on cost that needs no more passes.
        low, high = 0.0, max(batches).cost
        for _ in range(10):
            middle = (low + high) / 2
            trial = _fill(queue, budget, middle)
            if len(trial) <= count:
                batches, high = trial, middle
            else:
                low = middle
    # Costliest first: passes that run side by side are alike, and later ones reuse the first one's memory.
    parts = [queue.order[batch.first : batch.stop] for batch in sorted(batches, reverse=True)]
    return parts + [[]] * (count - len(parts))
