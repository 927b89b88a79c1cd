"""Seed the global generators of Python, NumPy and torch for one call of the user's code, even an async one."""

import inspect
import random
import types
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch


class Seeded:
    """Calls `function` with generator states of its own, so its draws depend on `seed` and on no other call."""

    def __init__(self, function: Callable[[], Any], seed: tuple[int | str, ...]) -> None:
        number = random.Random(repr(seed)).getrandbits(32)
        self.function = function
        self.states: tuple[Any, ...] = (
            random.Random(number).getstate(),
            np.random.RandomState(number).get_state(),
            torch.Generator().manual_seed(number).get_state(),
        )

    def _swap(self) -> None:
        own, self.states = self.states, (random.getstate(), np.random.get_state(), torch.get_rng_state())
        random.setstate(own[0])
        np.random.set_state(own[1])
        torch.set_rng_state(own[2])

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._swap()
        try:
            return function(*arguments)
        finally:
            self._swap()

    @types.coroutine
    def _finish(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Like `await`, but other calls get their own states back whenever this one waits."""
        try:
            waiting = self._run(steps.send, None)
            while True:
                try:
                    yield waiting
                except BaseException as error:  # such as the cancellation by a time-out
                    waiting = self._run(steps.throw, error)
                else:
                    waiting = self._run(steps.send, None)
        except StopIteration as end:
            return end.value

    def __call__(self) -> Any:
        result = self._run(self.function)
        return self._finish(result.__await__()) if inspect.isawaitable(result) else result
