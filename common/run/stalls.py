"""Say so when several steps in a row have no learning signal, or get the same score from a reward."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

from common.console import say
from common.episodes import Episode

QUIET_STEPS = 5


class Stalls:
    def __init__(self, steps: int) -> None:
        self.window = min(QUIET_STEPS, steps)
        self.span = f"the last {self.window} steps" if self.window > 1 else "this step"
        self.idle_steps = 0
        # For each reward, the distinct scores of its latest steps. None stands for an unscored completion.
        self.scores: dict[str, deque[set[float | None]]] = defaultdict(lambda: deque(maxlen=self.window))
        self.reported: set[str] = set()

    def _constant_rewards(self, episodes: Sequence[Episode]) -> list[str]:
        """A sentence about each reward that is constant over the window, and has not been reported yet."""
        sentences = []
        for name in dict.fromkeys(name for episode in episodes for name in episode.rewarded_by):
            scores = [episode.scores.get(name, math.nan) for episode in episodes]
            self.scores[name].append({None if math.isnan(score) else score for score in scores})
            score, *others = set().union(*self.scores[name])
            if len(self.scores[name]) == self.window and not others and name not in self.reported:
                self.reported.add(name)
                fact = "it scored no completion" if score is None else f"it gave {score:g} to every completion"
                sentences.append(f"The reward {name} was constant in {self.span}: {fact}.")
        return sentences

    def add_step(self, episodes: Sequence[Episode], idle: bool) -> None:
        self.idle_steps = self.idle_steps + 1 if idle else 0
        sentences = self._constant_rewards(episodes)
        if self.idle_steps == self.window:
            fix = "Check the reward against the samples. If they are all wrong, use easier prompts or larger groups."
            fix += " If they are all right, stop or use harder prompts."
            sentences = [f"no learning signal in {self.span}.", *sentences, fix]
        if sentences:
            say("Warning: " + " ".join(sentences))
