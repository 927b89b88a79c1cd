"""Split episodes into micro-batches under a token budget, as many for each rank and of like cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from common.episodes import Episode
from common.models.packing import shared_length

# At about this length, a token's attention costs as much as its linear layers.
ATTENTION_LENGTH = 24576

# (first, i): the tokens that the i-th episode adds to a micro-batch that began with the first-th.
Growth = Callable[[int, int], int]


@dataclass
class _Queue:
    """Episodes in the order in which micro-batches take them. `groups` and `growth` count places in that order."""

    order: list[int]
    groups: list[list[int]]  # those that should stay together
    growth: Growth


@dataclass(order=True)
class _MicroBatch:
    cost: float = 0.0
    members: list[int] = field(default_factory=list)
    tokens: int = 0


def _packed_queue(episodes: Sequence[Episode]) -> _Queue:
    """Sorted by their tokens, so that each episode follows the one with which it shares the most."""
    prompts = [list(episode.prompt.ids) for episode in episodes]
    order = sorted(range(len(episodes)), key=lambda i: (prompts[i], episodes[i].ids))
    rows = [episodes[i].sequence[:-1] for i in order]
    added = []
    for place, row in enumerate(rows):
        shared = shared_length(rows[place - 1], row) if place else 0
        # Replies that share tokens still need a prediction for each, so those count too.
        added.append(max(len(row) - shared, episodes[order[place]].length))
    by_prompt = groupby(range(len(order)), key=lambda place: prompts[order[place]])
    groups = [list(places) for _, places in by_prompt]
    return _Queue(order, groups, growth=lambda first, i: len(rows[i]) if i == first else added[i])


def _padded_queue(episodes: Sequence[Episode], encoder: bool) -> _Queue:
    """Longest first. Every row is as wide as the widest that may follow the first of its micro-batch."""
    encoder_lengths = [len(episode.prompt.ids) if encoder else 0 for episode in episodes]
    decoder_lengths = [len(episode.ids) if encoder else len(episode.sequence) - 1 for episode in episodes]
    order = sorted(range(len(episodes)), key=lambda i: -(encoder_lengths[i] + decoder_lengths[i]))
    widths = [0] * len(order)
    encoder_width = decoder_width = 0
    for place in reversed(range(len(order))):
        encoder_width = max(encoder_width, encoder_lengths[order[place]])
        decoder_width = max(decoder_width, decoder_lengths[order[place]])
        widths[place] = encoder_width + decoder_width
    groups = [[place] for place in range(len(order))]
    return _Queue(order, groups, growth=lambda first, i: widths[first])


def _fill(queue: _Queue, token_costs: list[float], budget: int, max_cost: float) -> list[_MicroBatch]:
    """Fill micro-batches in order, each up to `budget` tokens and `max_cost`."""

    def fits(batch: _MicroBatch, places: list[int]) -> bool:
        sizes = [queue.growth(batch.members[0], place) for place in places]
        cost = sum(size * token_costs[place] for size, place in zip(sizes, places, strict=True))
        return batch.tokens + sum(sizes) <= budget and batch.cost + cost <= max_cost

    batches: list[_MicroBatch] = []
    for group in queue.groups:
        for place in group:
            # Splitting a group computes its prompt twice, so one that does not fit here starts a new micro-batch.
            needed = group if place == group[0] else [place]
            if not batches or not fits(batches[-1], needed):
                batches.append(_MicroBatch())
            batch = batches[-1]
            batch.members.append(place)
            size = queue.growth(batch.members[0], place)
            batch.tokens += size
            batch.cost += size * token_costs[place]
    return batches


def plan(episodes: Sequence[Episode], budget: int, ranks: int, packed: bool, encoder: bool = False) -> list[list[int]]:
    """Indices of episodes, one list a micro-batch; rank r takes every `ranks`-th from the r-th.

    No micro-batch passes the budget, except a single episode that is longer by itself. Empty lists bring
    the count up to a multiple of `ranks`.
    """
    queue = _packed_queue(episodes) if packed else _padded_queue(episodes, encoder)
    token_costs = [1 + len(episodes[i].sequence) / ATTENTION_LENGTH for i in queue.order]
    batches = _fill(queue, token_costs, budget, math.inf)
    count = max(math.ceil(len(batches) / ranks), 1) * ranks
    if ranks > 1 and batches:
        # Ranks wait for one another, so bisect for the lowest limit on cost that needs no more passes.
        low, high = 0.0, max(batches).cost
        for _ in range(10):
            middle = (low + high) / 2
            trial = _fill(queue, token_costs, budget, middle)
            if len(trial) <= count:
                batches, high = trial, middle
            else:
                low = middle
    # Costliest first: passes that run side by side are alike, and later ones reuse the first one's memory.
    batches.sort(reverse=True)
    parts = [[queue.order[place] for place in batch.members] for batch in batches]
    return parts + [[]] * (count - len(parts))
