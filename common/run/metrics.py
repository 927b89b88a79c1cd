"""Collect the figures of one step."""

import math
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from common import ranks
from common.episodes import Episode


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_memory() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


class Meter:
    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.episodes: Sequence[Episode] = ()
        self.held_out: Sequence[Episode] = ()
        self._sums: dict[str, tuple[Tensor, int]] = {}

    def set(self, values: Mapping[str, float | Tensor]) -> None:
        """Record figures that every rank knows in full."""
        self.values |= {name: value if isinstance(value, int) else float(value) for name, value in values.items()}

    def spread(self, name: str, values: Tensor) -> None:
        """Record the mean, least and greatest of values that every rank knows in full, leaving out NaN."""
        known = values[~values.isnan()].double()
        known = known if len(known) else known.new_full((1,), math.nan)
        self.set({f"{name}/mean": known.mean(), f"{name}/min": known.min(), f"{name}/max": known.max()})

    def average(self, values: Mapping[str, Tensor]) -> None:
        """Add this rank's values to means over all passes and ranks. A mean overrides a figure that was `set`."""
        for name, value in values.items():
            total, count = self._sums.get(name, (0, 0))
            self._sums[name] = (value.detach().double().sum() + total, count + value.numel())

    def add(self, name: str, value: Tensor) -> None:
        """Add this rank's value to a sum over all passes and ranks."""
        self._sums[name] = (value.detach().double() + self._sums.get(name, (0, 0))[0], int(ranks.rank() == 0))

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        start = _now()
        yield
        self.values[f"time/{phase}"] = self.values.get(f"time/{phase}", 0.0) + _now() - start

    def describe(self, episodes: Sequence[Episode], held_out: bool = False) -> None:
        """Record the rewards and lengths of all ranks' episodes, and keep them for the logs."""
        prefix = "eval/" if held_out else ""
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        lengths = torch.tensor([episode.length for episode in episodes])
        self.spread(f"{prefix}reward", rewards)
        self.spread(f"{prefix}length", lengths)
        for name in sorted({name for episode in episodes for name in episode.scores}):
            scores = torch.tensor([episode.scores.get(name, math.nan) for episode in episodes], dtype=torch.float64)
            self.set({f"{prefix}reward/{name}/mean": scores.nanmean()})
        truncated = sum(not episode.finished for episode in episodes) / len(episodes)
        self.set({f"{prefix}reward/unscored": int(rewards.isnan().sum()), f"{prefix}truncated": truncated})
        if held_out:
            self.held_out = episodes
            return
        self.episodes = episodes
        self.set({"completion_tokens": int(lengths.sum())})
        if logps := [logp for episode in episodes for logp in episode.sampler_logps]:
            # What stands if no token is trained on: the sampler's estimate, and a policy that did not move.
            self.set({"entropy": -sum(logps) / len(logps), "ratio": 1.0, "clip_fraction": 0.0})

    def result(self) -> dict[str, float]:
        """All figures, over all ranks. All ranks must call it."""
        mine = {name: (float(total), count) for name, (total, count) in self._sums.items()}
        everyone = ranks.gather([(mine, _peak_memory())])
        values = self.values | {"memory/peak_gib": max(peak for _, peak in everyone)}
        for name in mine:
            total, count = (sum(sums[name][i] for sums, _ in everyone) for i in (0, 1))
            values[name] = total / count if count else values.get(name, 0.0)
        if "time/step" in values:
            values["tokens_per_second"] = values["completion_tokens"] / values["time/step"]
        return values
