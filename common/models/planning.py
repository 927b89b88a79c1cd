"""Split episodes into micro-batches under a token budget, as many for each rank and of like cost.

Every rank plans the whole step, so nothing here may take time for each token, or copy a sequence.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from common.episodes import Episode
from common.models.packing import shared_length

# At about this length, a token's attention costs as much as its linear layers.
ATTENTION_LENGTH = 24576

# (first, stop): the tokens, and the cost, of a micro-batch of the episodes at those places of a queue.
Growth = Callable[[int, int], tuple[int, float]]


@dataclass
class _Queue:
    """Episodes in the order in which micro-batches take them."""

    order: list[int]
    group_starts: Sequence[int]  # for each place, the first of those that should stay with it
    growth: Growth


class _MicroBatch(NamedTuple):
    cost: float
    first: int
    stop: int


def _length(episode: Episode) -> int:
    return len(episode.prompt.ids) + len(episode.ids)


def _token_cost(episode: Episode) -> float:
    return 1 + _length(episode) / ATTENTION_LENGTH


def _shared_tokens(a: Episode, b: Episode) -> int:
    if a.prompt is b.prompt:
        return len(a.prompt.ids) + shared_length(a.ids, b.ids)
    return shared_length(a.sequence, b.sequence)


def _packed_queue(episodes: Sequence[Episode]) -> _Queue:
    """Sorted by their tokens, so that each episode follows the one with which it shares the most."""
    distinct = {id(episode.prompt): episode.prompt for episode in episodes}
    prompts = {key: list(prompt.ids) for key, prompt in distinct.items()}
    order = sorted(range(len(episodes)), key=lambda i: (prompts[id(episodes[i].prompt)], episodes[i].ids))
    queue = [episodes[i] for i in order]
    rows = [_length(episode) - 1 for episode in queue]  # the last token predicts nothing
    added, group_starts = rows[:1], [0]
    for place, (previous, episode) in enumerate(pairwise(queue), 1):
        shared = min(_shared_tokens(previous, episode), rows[place - 1])
        # Replies that share tokens still need a prediction for each, so those count too.
        new = rows[place] - shared
        added.append(new if new >= len(episode.ids) else max(new, episode.length))
        same_prompt = prompts[id(previous.prompt)] == prompts[id(episode.prompt)]
        group_starts.append(group_starts[-1] if same_prompt else place)
    token_costs = [_token_cost(episode) for episode in queue]
    tokens = list(accumulate(added))
    costs = list(accumulate(size * cost for size, cost in zip(added, token_costs, strict=True)))

    def growth(first: int, stop: int) -> tuple[int, float]:
        size = rows[first] + tokens[stop - 1] - tokens[first]
        return size, rows[first] * token_costs[first] + (costs[stop - 1] - costs[first])

    return _Queue(order, group_starts, growth)


def _padded_queue(episodes: Sequence[Episode], encoder: bool) -> _Queue:
    """Longest first. Every row is as wide as the widest that may follow the first of its micro-batch."""
    encoder_lengths = [len(episode.prompt.ids) if encoder else 0 for episode in episodes]
    decoder_lengths = [len(episode.ids) if encoder else _length(episode) - 1 for episode in episodes]
    order = sorted(range(len(episodes)), key=lambda i: -(encoder_lengths[i] + decoder_lengths[i]))
    widths = [0] * len(order)
    encoder_width = decoder_width = 0
    for place in reversed(range(len(order))):
        encoder_width = max(encoder_width, encoder_lengths[order[place]])
        decoder_width = max(decoder_width, decoder_lengths[order[place]])
        widths[place] = encoder_width + decoder_width
    costs = [0, *accumulate(_token_cost(episodes[i]) for i in order)]

    def growth(first: int, stop: int) -> tuple[int, float]:
        return widths[first] * (stop - first), widths[first] * (costs[stop] - costs[first])

    return _Queue(order, range(len(order)), growth)


def _fill(queue: _Queue, budget: int, max_cost: float) -> list[_MicroBatch]:
    """Fill micro-batches in order, each up to `budget` tokens and `max_cost`."""

    def overflows(first: int, last: int) -> bool:
        tokens, cost = queue.growth(first, last + 1)
        return tokens > budget or cost > max_cost

    batches, first, places = [], 0, range(len(queue.order))
    while first < len(places):
        stop = bisect_left(places, True, lo=first + 1, key=partial(overflows, first))
        # Splitting a group computes its prompt twice, so one that does not fit here starts a new micro-batch.
        if stop < len(places) and queue.group_starts[stop] > first:
            stop = queue.group_starts[stop]
        batches.append(_MicroBatch(queue.growth(first, stop)[1], first, stop))
        first = stop
    return batches


def plan(episodes: Sequence[Episode], budget: int, ranks: int, packed: bool, encoder: bool = False) -> list[list[int]]:
    """Indices of episodes, one list a micro-batch; rank r takes every `ranks`-th from the r-th.

    No micro-batch passes the budget, except a single episode that is longer by itself. Empty lists bring
    the count up to a multiple of `ranks`.
    """
    queue = _packed_queue(episodes) if packed else _padded_queue(episodes, encoder)
    batches = _fill(queue, budget, math.inf)
    count = max(math.ceil(len(batches) / ranks), 1) * ranks
    if ranks > 1 and batches:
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
