"""Split episodes into micro-batches under a token budget, as many for each rank and of like cost."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

from common.episodes import Episode
from common.models.packing import shared_length

# At about this length, a token's attention costs as much as its linear layers.
ATTENTION_LENGTH = 24576

# (first, i): the tokens that the i-th episode adds to a micro-batch that began with the first-th.
Growth = Callable[[int, int], int]


def _cut(
    groups: list[list[int]], grow: Growth, rates: list[float], budget: int, cap: float
) -> list[tuple[float, list[int]]]:
    """Fill micro-batches in order, up to `budget` tokens and `cap` cost. Returns (cost, members) for each."""
    parts: list[tuple[float, list[int]]] = []
    members: list[int] = []
    tokens, cost = 0, 0.0

    def fits(more: list[int]) -> bool:
        sizes = [grow(members[0], i) for i in more]
        more_cost = sum(size * rates[i] for size, i in zip(sizes, more, strict=True))
        return tokens + sum(sizes) <= budget and cost + more_cost <= cap

    for group in groups:
        for i in group:
            # Splitting a group computes its prompt twice, so one that does not fit here starts afresh.
            if members and not fits(group if i == group[0] else [i]):
                parts.append((cost, members))
                members, tokens, cost = [], 0, 0.0
            members.append(i)
            tokens += grow(members[0], i)
            cost += grow(members[0], i) * rates[i]
    return [*parts, (cost, members)] if members else parts


def _packed_sizes(episodes: Sequence[Episode]) -> tuple[list[int], list[list[int]], Growth]:
    keys = [(list(episode.prompt.ids), episode.ids) for episode in episodes]
    order = sorted(range(len(episodes)), key=keys.__getitem__)
    rows = [episodes[i].sequence[:-1] for i in order]
    # Replies that share tokens still need a prediction each, so those count too.
    added = [
        max(len(row) - shared_length(before, row), episodes[i].length)
        for i, before, row in zip(order, [[], *rows], rows, strict=False)
    ]
    groups = [list(group) for _, group in groupby(range(len(order)), key=lambda j: keys[order[j]][0])]
    return order, groups, lambda first, i: len(rows[i]) if i == first else added[i]


def _padded_sizes(episodes: Sequence[Episode], encoder: bool) -> tuple[list[int], list[list[int]], Growth]:
    sides = [(len(e.prompt.ids), len(e.ids)) if encoder else (0, len(e.sequence) - 1) for e in episodes]
    order = sorted(range(len(episodes)), key=lambda i: -sum(sides[i]))
    # Every row is as wide as the widest that may follow the first.
    widest = list(accumulate((sides[i] for i in reversed(order)), lambda a, b: (max(a[0], b[0]), max(a[1], b[1]))))[
        ::-1
    ]
    return order, [[j] for j in range(len(order))], lambda first, i: sum(widest[first])


def plan(episodes: Sequence[Episode], budget: int, ranks: int, packed: bool, encoder: bool = False) -> list[list[int]]:
    """Indices of episodes, one list a micro-batch; rank r takes every `ranks`-th from the r-th.

    No micro-batch passes the budget, except a single episode that is longer by itself. Empty lists bring
    the count up to a multiple of `ranks`.
    """
    order, groups, grow = _packed_sizes(episodes) if packed else _padded_sizes(episodes, encoder)
    rates = [1 + (len(episodes[i].prompt.ids) + len(episodes[i].ids)) / ATTENTION_LENGTH for i in order]
    parts = _cut(groups, grow, rates, budget, float("inf"))
    count = max(-(-len(parts) // ranks), 1) * ranks
    if ranks > 1 and parts:
        # Ranks wait for one another, so bisect for the lowest cap on cost that needs no more passes.
        low, high = 0.0, max(parts)[0]
        for _ in range(10):
            trial = _cut(groups, grow, rates, budget, (low + high) / 2)
            if len(trial) <= count:
                parts, high = trial, (low + high) / 2
            else:
                low = (low + high) / 2
    # Costliest first: passes that run side by side are alike, and later ones reuse the first one's memory.
    return [[order[j] for j in members] for _, members in sorted(parts, reverse=True)] + [[]] * (count - len(parts))
