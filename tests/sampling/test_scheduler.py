"""The scheduler under random loads, against a pretend cache that notes whose token each place holds."""

import math
import random

import pytest

from common.fast.paged import PAGE, SCRATCH_PAGE, pages_for
from common.fast.scheduler import Prefix, Row, Scheduler


class Pretend:
    def __init__(self, capacity=math.inf):
        self.scheduler, self.places = Scheduler(capacity), {}
        self.computed = self.passes = self.prefills = 0

    def write(self, pages, place, what):
        self.places[pages[place // PAGE], place % PAGE] = what
        self.computed += 1

    def compute(self, row, place):
        """Store one token, which must find all of its sequence before it."""
        prefix = row.prefix
        self.write(row.pages, prefix.gap + len(prefix.ids) + place, (row, place))
        self.read(row, place + 1)

    def read(self, row, count):
        wanted = [(row.prefix, i) for i in range(len(row.prefix.ids))] + [(row, i) for i in range(count)]
        places = range(row.prefix.gap, row.prefix.gap + len(wanted))
        assert [self.places[row.pages[i // PAGE], i % PAGE] for i in places] == wanted

    def turn(self, lengths, max_live, keep=False):
        """Give each row so many more tokens."""
        scheduler, left = self.scheduler, dict(lengths)
        scheduler.submit(list(left), max_live)
        while scheduler.busy:
            work = scheduler.schedule()
            assert 0 < len(scheduler.live) <= max_live and scheduler.used <= scheduler.capacity
            for prefix in work.prefixes:
                for i in range(len(prefix.ids)):
                    self.write(prefix.pages, prefix.gap + i, (prefix, i))
            for row, place in work.backlog:
                self.compute(row, place)
            for row in scheduler.live:
                assert SCRATCH_PAGE not in row.pages and max(row.pages) <= scheduler.issued
                self.compute(row, len(row.tokens) - 1) if row.tokens else self.read(row, 0)
                row.tokens.append(0)
                left[row] -= 1
            self.passes += 1
            self.prefills += bool(work.prefixes)
            scheduler.finish([row for row in scheduler.live if not left[row]], keep)
        assert set(left.values()) == {0}


def groups(rng, count, size):
    prefixes = [Prefix((0,) * rng.choice([1, 15, 16, 17, 40])) for _ in range(count)]
    return [Row(prefix) for prefix in prefixes for _ in range(size)]


@pytest.mark.parametrize("seed", range(60))
def test_every_row_ends_sees_only_its_own_past_and_returns_its_pages(seed):
    rng = random.Random(seed)
    longest = pages_for(40) + pages_for(3 * 50)  # any one row fits
    pretend = Pretend(rng.choice([longest, longest + 5, 3 * longest, math.inf]))
    rows = groups(rng, rng.randint(1, 4), rng.randint(1, 4))
    for _ in range(3):
        pretend.turn({row: rng.choice([1, 2, 16, 30]) for row in rows}, rng.randint(1, 9), keep=True)
        rows = rng.sample(rows, rng.randint(1, len(rows)))
        for row in rows:
            row.tokens += [0] * rng.randint(0, 20)  # an environment's
    pretend.scheduler.submit([], 1)
    assert sorted(pretend.scheduler.free) == list(range(1, pretend.scheduler.issued + 1))


@pytest.mark.parametrize("seed", range(5))
def test_skewed_lengths_keep_the_batch_full_and_each_token_is_computed_once(seed):
    rng, pretend = random.Random(seed), Pretend()
    lengths = {row: min(60, math.ceil(rng.lognormvariate(1.5, 1))) for row in groups(rng, 32, 8)}
    pretend.turn(lengths, 16)
    assert pretend.passes + pretend.prefills <= 1.25 * (sum(lengths.values()) / 16 + max(lengths.values()))
    prompts = sum(len(prefix.ids) for prefix in {row.prefix for row in lengths})
    assert pretend.computed == prompts + sum(lengths.values()) - len(lengths)


def test_a_group_holds_its_prompt_once():
    pretend, prefix = Pretend(), Prefix((0,) * 100)
    pretend.turn({Row(prefix): 5 for _ in range(8)}, 8)
    assert pretend.scheduler.issued == pages_for(100) + 8


def test_an_episode_that_can_never_fit_is_an_error():
    with pytest.raises(MemoryError, match="room for 32 tokens. One episode has 33"):
        Pretend(2).turn({Row(Prefix((0,) * 16)): 50}, 1)
