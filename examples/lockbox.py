"""An environment class for `--env`. Its public methods are the policy's tools, and each episode has its own box."""

import random
from typing import Any


class Lockbox:
    def reset(self, seed: int, **row: Any) -> None:
        self.code = random.Random(seed).randrange(10)
        self.tries: list[int] = []

    def read_note(self) -> int:
        """Read the note that has the box's code."""
        return self.code

    def unlock(self, code: int) -> str:
        """Try a code. Only the first try counts.

        Args:
            code: One digit.
        """
        self.tries.append(code)
        return "open" if self.get_reward() else "shut"

    def get_reward(self) -> float:
        return float(self.tries[:1] == [self.code])
