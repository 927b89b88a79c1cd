"""Members that earlier releases' classes had. Each class here is merged into today's class of the same name."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from common import interrupts, ranks


class Episode:
    PACKED = {"ids": "i", "sampler_logps": "d", "token_rewards": "d"}  # the type codes of format version 2

    def peek(self, name: str) -> Sequence[Any]:
        return getattr(self, name)


class Policy:
    """A program may assign to these, which has no effect."""

    @cached_property
    def reading_budget(self: Any) -> int:
        return self.budget

    @cached_property
    def cached(self: Any) -> bool:
        return self.sampler.cached

    @cached_property
    def block_sparse(self: Any) -> bool:
        return self.fast and ranks.platform() == "cuda"

    @cached_property
    def cache_bytes(self: Any) -> int:
        return self.sampler.cache_bytes


class Run:
    @property
    def first(self: Any) -> int:
        return self._first

    @property
    def signal(self) -> int:
        return interrupts.received

    @signal.setter
    def signal(self, number: int) -> None:
        interrupts.received = number

    def evaluation_due(self: Any, step: int) -> bool:
        self.end_updates()
        return self.should_evaluate(step)
