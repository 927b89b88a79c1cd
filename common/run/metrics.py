"""Collect the metrics of one step."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from common import ranks
from common.console import say
from common.episodes import CALL_FAILED, Episode
from common.errors import require
from common.run.evaluation import ambiguous_totals, held_out_sets, over_prompts, what_was_scored

Function = TypeVar("Function", bound=Callable[..., Any])

# For each optimizer step since `Run` last looked, whether its gradient was finite. A script may log only some meters.
FINITE_GRADIENTS: list[bool] = []
UNSHARED_GRADIENT = (
    "The ranks have different gradient norms, so they did not share their gradients. Usually the script calls the "
    "policy directly, as in `policy(batch)`. Compute everything that has a gradient through the `model` that DDP wraps."
)
AMBIGUOUS_TOTAL = (
    "A reward function gave them None, which may be a failure or mean another task. So eval/reward/mean is left out: "
    "see each function's mean, and the share that it scored. If None means another task, give each task its own "
    "--eval-dataset file, or raise --eval-samples."
)


def now() -> float:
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
        self.advantages: dict[int, float] = {}  # by the `id` of an episode
        self.idle = False  # set by the script if a step has no learning signal; several in a row cause a warning
        self._sums: dict[str, tuple[Tensor, int]] = {}

    def set(self, values: Mapping[str, float | Tensor]) -> None:
        """Record metrics that already cover all ranks."""
        self.values |= {name: value if isinstance(value, int) else float(value) for name, value in values.items()}

    def spread(self, name: str, values: Tensor) -> None:
        """Record the mean, min and max of values that already cover all ranks. NaN is ignored."""
        known = values[~values.isnan()].double()
        known = known if len(known) else known.new_full((1,), math.nan)
        self.set({f"{name}/mean": known.mean(), f"{name}/min": known.min(), f"{name}/max": known.max()})

    def average(self, values: Mapping[str, Tensor]) -> None:
        """Add this rank's values to means over all micro-batches and ranks. A mean overrides `set`."""
        for name, value in values.items():
            total, count = self._sums.get(name, (0, 0))
            self._sums[name] = (value.detach().double().sum() + total, count + value.numel())

    def add(self, name: str, value: Tensor) -> None:
        """Add this rank's value to a sum over all micro-batches and ranks."""
        self._sums[name] = (value.detach().double() + self._sums.get(name, (0, 0))[0], int(ranks.rank() == 0))

    def gradient(self, norm: Tensor, learning_rate: float) -> None:
        """Record one optimizer step. It counts as skipped if the gradient norm is not finite."""
        self.average({"grad_norm": norm, "skipped_updates": ~norm.isfinite()})
        self.set({"learning_rate": learning_rate})
        FINITE_GRADIENTS.append(bool(norm.isfinite()))

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        start = now()
        yield
        self.values[f"time/{phase}"] = self.values.get(f"time/{phase}", 0.0) + now() - start

    def _summarise(self, episodes: Sequence[Episode], prefix: str) -> None:
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        lengths = torch.tensor([episode.length for episode in episodes])
        self.spread(f"{prefix}reward", rewards)
        self.spread(f"{prefix}length", lengths)
        for name in sorted({name for episode in episodes for name in episode.scores}):
            scores = torch.tensor([episode.scores.get(name, math.nan) for episode in episodes], dtype=torch.float64)
            self.set({f"{prefix}reward/{name}/mean": scores.nanmean()})
        truncated = sum(not episode.finished for episode in episodes) / len(episodes)
        self.set({f"{prefix}reward/unscored": int(rewards.isnan().sum()), f"{prefix}truncated": truncated})
        if any("tools" in episode.prompt.options for episode in episodes):
            failed = [x for episode in episodes for x in episode.notes.get(CALL_FAILED, ())]
            share = sum(failed) / len(failed) if failed else math.nan
            self.set({f"{prefix}tool_calls": len(failed) / len(episodes), f"{prefix}tool_failures": share})

    def _describe_held_out(self, episodes: Sequence[Episode]) -> None:
        """A set with an ambiguous total has no overall reward, since a failed judge might have raised it."""
        self.held_out = episodes
        if ambiguous := ambiguous_totals(episodes):
            say(f"{len(ambiguous):,} held-out completions have no total. {AMBIGUOUS_TOTAL}")
        for episode in ambiguous:
            episode.reward = math.nan
        without_total = {id(episode) for episode in ambiguous}
        for prefix, numbers in held_out_sets([episode.prompt for episode in episodes]).items():
            members = [episodes[i] for i in numbers]
            self._summarise(members, prefix)
            self.set({prefix + name: x for name, x in (what_was_scored(members) | over_prompts(members)).items()})
            if any(id(episode) in without_total for episode in members):
                self.set({f"{prefix}reward/{name}": math.nan for name in ("mean", "min", "max", "stderr")})

    def describe_tokens(self, name: str, values: Tensor) -> None:
        """Record the mean of a per-token metric [N] over the sampled tokens of the held-out episodes."""
        each = values.cpu().split([episode.length for episode in self.held_out])
        for prefix, numbers in held_out_sets([episode.prompt for episode in self.held_out]).items():
            self.set({prefix + name: torch.cat([each[i] for i in numbers]).mean()})

    def describe_advantages(self, episodes: Sequence[Episode], advantages: Tensor) -> None:
        """Keep each episode's mean of the per-token advantages [N], to show beside its text."""
        each = advantages.cpu().split([episode.length for episode in episodes])
        self.advantages |= {id(episode): float(x.nanmean()) for episode, x in zip(episodes, each, strict=True)}

    def describe(self, episodes: Sequence[Episode], held_out: bool = False) -> None:
        """Record the rewards and lengths of all ranks' episodes, and keep them for the logs."""
        if not episodes:
            return
        if held_out:
            self._describe_held_out(episodes)
            return
        self.episodes = episodes
        self._summarise(episodes, "")
        self.set({"completion_tokens": sum(episode.length for episode in episodes)})
        # A fork's token loop may record no entropies. Minus a sampled token's log-probability is an estimate of one.
        entropies = np.concatenate([e.entropies or np.negative(e.sampler_logps) for e in episodes])
        if len(entropies):
            self.set({"entropy": entropies.mean()})

    def result(self) -> dict[str, float]:
        """All metrics, over all ranks. All ranks must call it."""
        mine = {name: (float(total), count) for name, (total, count) in self._sums.items()}
        everyone = ranks.gather([(mine, _peak_memory())])
        values = self.values | {"memory/peak_gib": max(peak for _, peak in everyone)}
        norms = [sums["grad_norm"][0] for sums, _ in everyone if "grad_norm" in sums]
        require(not any(abs(norm - norms[0]) > 1e-5 * norms[0] for norm in norms), UNSHARED_GRADIENT)
        for name in mine:
            total, count = (sum(sums[name][i] for sums, _ in everyone) for i in (0, 1))
            values[name] = total / count if count else values.get(name, 0.0)
        if "time/step" in values and "completion_tokens" in values:
            values["tokens_per_second"] = values["completion_tokens"] / values["time/step"]
        return values


def timed(function: Function) -> Function:
    """Record a function's seconds as `time/NAME`, in the meter among its arguments."""

    @wraps(function)
    def with_time(*arguments: Any, **named: Any) -> Any:
        meter = next((x for x in (*arguments, *named.values()) if isinstance(x, Meter)), None) or Meter()
        with meter.time(function.__name__):
            return function(*arguments, **named)

    return cast(Function, with_time)
