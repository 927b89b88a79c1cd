"""Call the reward functions, check their results, and compute the weighted sum."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

from common import parts
from common.chat.messages import as_messages, conversation_of, normal
from common.chat.seeding import Seeded
from common.chat.tokenizer import Tokenizer
from common.chat.user_code import call_all, load_function
from common.episodes import Episode
from common.errors import UserCodeError, UserError, brief, require
from common.rewards.reward_model import RewardModel

# Given to every function that takes **kwargs, as in TRL.
STANDARD_INPUTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# Given only to functions that name them.
EXTRA_INPUTS = ("conversation", "gold_answer", "finished", "prompt_text", "max_tokens")
# How Python's errors begin when text is read as a message.
READ_AS_MESSAGE = ("string indices must be integers", "'str' object has no attribute 'get'")


@dataclass
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    is_built_in: bool = False

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.takes = {p.name for p in named}.union(STANDARD_INPUTS if self.takes_all else ())
        self.required = {p.name for p in named if p.default is p.empty}


def _load(spec: str, weight: float, policy: Tokenizer, precision: str) -> Reward:
    if spec.startswith("model:"):
        continues = not policy.templated and policy.source.kind != "encoder-decoder"
        model = RewardModel(spec.removeprefix("model:"), policy.source.trust_remote_code, precision, continues)
        return Reward(model.name, model, weight, is_built_in=True)
    if ".py" in spec or ":" in spec:
        return Reward(spec.rpartition(":")[2], load_function(spec), weight)
    return Reward(spec, parts.answers().load_reward(spec), weight, is_built_in=True)


def load_rewards(
    specs: Sequence[str], weights: Sequence[float], tokenizer: Tokenizer, precision: str = "auto"
) -> list[Reward]:
    """The functions that --reward names. A name that is taken gets a number."""
    specs = [spec for spec in specs if spec != "none"]
    require(len(weights) in (0, len(specs)), f"--reward-weights has {len(weights)} values for {len(specs)} rewards.")
    require(all(map(math.isfinite, weights)), "--reward-weights must be finite.")
    rewards: list[Reward] = []
    for number, (spec, weight) in enumerate(zip(specs, weights or [1.0] * len(specs), strict=True), 1):
        reward = _load(spec, weight, tokenizer, precision)
        if any(other.name == reward.name for other in rewards):
            reward.name += f"_{number}"
        rewards.append(reward)
    return rewards


def _cell(row: dict[str, Any], name: str) -> Any:
    return row[name] if name in row else next((x for key, x in row.items() if normal(key) == normal(name)), None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy and torch


def _number(name: str, value: Any) -> float:
    value = _plain(value)
    if value is not None and not isinstance(value, Real):
        raise UserError(f"The reward {name} returned {brief(value, 80)} instead of a number or None.")
    if isinstance(value, int) and value.bit_length() > 1000:
        value = math.inf
    score = math.nan if value is None else float(value)
    # Beyond this, a square overflows float32 in the losses.
    require(
        not abs(score) > 1e15,
        f"The reward {name} returned {score}. Rewards must be finite and below 1e15; None means unscored.",
    )
    return score


def _per_token(name: str, item: Any, length: int) -> list[float]:
    """One function's result for one completion, as a reward for each token."""
    item = _plain(item)
    if not isinstance(item, list | tuple):
        return [0.0] * (length - 1) + [_number(name, item)]
    require(
        len(item) == length,
        f"The reward {name} returned {len(item)} token rewards for a completion of {length} tokens.",
    )
    return [_number(name, value) for value in item]


def _token_scores(reward: Reward, result: Any, episodes: Sequence[Episode]) -> list[list[float]]:
    """A function's result, as a score for each token of each episode."""
    result = _plain(result)
    shape = f"{len(result)} values" if isinstance(result, list | tuple) else brief(result, 80)
    fits = isinstance(result, list | tuple) and len(result) == len(episodes)
    require(
        fits,
        f"The reward {reward.name} returned {shape} for {len(episodes)} completions. Return one for each.",
    )
    return [_per_token(reward.name, item, episode.length) for episode, item in zip(episodes, result, strict=True)]


def _add_up(rewards: Sequence[Reward], results: Sequence[Any], episodes: Sequence[Episode]) -> None:
    """A function that scores none of a group does not apply to that task, and is left out of the group's sums.

    If it scores only a part of a group, it has failed on the rest. Those are unscored, because 0 may be a good score.
    In a group of one, a failure cannot be detected, and counts as a function that does not apply.
    """
    groups = [episode.group for episode in episodes]
    scored = set()
    for reward, result in zip(rewards, results, strict=True):
        each = _token_scores(reward, result, episodes)
        its_groups = {group for group, tokens in zip(groups, each, strict=True) if not math.isnan(sum(tokens))}
        for episode, group, tokens in zip(episodes, groups, each, strict=True):
            episode.scores[reward.name] = math.fsum(tokens)
            if reward.weight and group in its_groups:
                scored.add(group)
                pairs = zip(episode.token_rewards, tokens, strict=True)
                episode.token_rewards = [total + reward.weight * score for total, score in pairs]
    only_metrics = not any(reward.weight for reward in rewards)
    for episode, group in zip(episodes, groups, strict=True):
        episode.reward = math.fsum(episode.token_rewards) if group in scored or only_metrics else math.nan
        if math.isnan(episode.reward):
            episode.token_rewards = [0.0] * episode.length


@dataclass
class Rewards:
    rewards: list[Reward]
    tokenizer: Tokenizer
    max_tokens: int  # that the policy may sample in an episode
    _: KW_ONLY
    held_out_max_tokens: int = 0  # if it differs
    turns: int = 1  # the maximum number of turns in an episode
    columns: Collection[str] = ()  # the data's
    conversational: bool = False
    environment: Any = None  # from extras/agents, which adds to the inputs

    def __post_init__(self) -> None:
        """Columns are also passed under normalized names. Refuse a function that needs a missing one."""
        self._passed = sorted({*self.columns, *map(normal, self.columns)} - {*STANDARD_INPUTS})
        offered = {*self._passed, *STANDARD_INPUTS, *EXTRA_INPUTS, *getattr(self.environment, "input_names", ())}
        for reward in self.rewards:
            for name in () if reward.is_built_in else sorted(reward.takes & {*EXTRA_INPUTS} & {*self._passed}):
                cause = f"The reward {reward.name} takes `{name}`, which is both plainrl's own argument and a column"
                raise UserError(f"{cause} of the data. Rename the column, and the argument too if it means the column.")
            if missing := ", ".join(sorted(reward.required - offered)):
                fix = f"It can take prompts, completions, completion_ids and the columns {brief(sorted(self.columns))}."
                raise UserError(f"The reward {reward.name} takes {missing}, which the data does not have. {fix}")

    @property
    def model_bytes(self) -> int:
        return sum(reward.function.nbytes for reward in self.rewards if isinstance(reward.function, RewardModel))

    def _limit(self, episode: Episode) -> int:
        """The most tokens that the sampler allowed an episode. If it was not sampled here, the flags decide."""
        held_out = self.held_out_max_tokens if episode.prompt.held_out else 0
        return episode.limit * self.turns or held_out or self.max_tokens

    def _inputs(
        self, reward: Reward, episodes: Sequence[Episode], state: Any, logged: dict[str, list[float]]
    ) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            require(isinstance(name, str), f"The reward {reward.name} gave log_metric the name {name!r}. Use text.")
            values = logged.setdefault(name, [])
            values.append(float(value))
            for episode in episodes:
                episode.scores[name] = sum(values) / len(values)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.notes[column] = _plain(value)
                try:  # now, while an error still saves the run
                    json.dumps(episode.notes, default=str)
                except (TypeError, ValueError) as error:
                    cause = f"The reward {reward.name} gave log_extra {brief(value, 80)} as {column!r}"
                    raise UserError(f"{cause}, which JSON cannot hold: {brief(error)}.") from None

        lists: dict[str, Callable[[Episode], Any]] = {
            "prompts": lambda e: as_messages(e.prompt.content) if self.conversational else e.prompt.content,
            "completions": lambda e: e.turns if self.conversational else e.completion,
            "completion_ids": lambda e: e.chosen_ids,
            "conversation": conversation_of,
            "gold_answer": lambda e: e.prompt.gold,
            "finished": lambda e: e.finished,
            "prompt_text": lambda e: self.tokenizer.decode(e.prompt.ids, special=True),
            "max_tokens": self._limit,
        }
        shared = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        inputs = {name: shared[name] for name in reward.takes & shared.keys()}
        # Copies, so that a function cannot change the data or the next function's inputs.
        for name in self._passed:
            if reward.takes_all or name in reward.takes:
                inputs[name] = [copy.deepcopy(_cell(episode.prompt.columns, name)) for episode in episodes]
        for name in reward.takes & lists.keys():
            inputs[name] = [copy.deepcopy(lists[name](episode)) for episode in episodes]
        return self.environment.reward_inputs(reward, inputs, episodes) if self.environment else inputs

    def score(self, episodes: Sequence[Episode], step: int = 0, steps: int = 0, epoch: float = 0.0) -> None:
        """Set the episodes' rewards. An unscored episode gets NaN."""
        if not episodes:
            return
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps, epoch=epoch)
        logged: dict[str, list[float]] = {}
        calls = []
        for reward in self.rewards:
            call = partial(reward.function, **self._inputs(reward, episodes, state, logged))
            calls.append((f"The reward {reward.name}", Seeded(call, (reward.name, step, *episodes[0].seed))))
        weighted = tuple(reward.name for reward in self.rewards if reward.weight)
        for episode in episodes:  # pass@k reads the first score, so add these before any `log_metric`
            episode.scores |= {reward.name: math.nan for reward in self.rewards}
            episode.rewarded_by = weighted
            episode.token_rewards = [0.0] * episode.length
        try:
            results = call_all(calls)
        except UserCodeError as error:
            texts = not self.conversational and any(isinstance(episode.prompt.content, str) for episode in episodes)
            if texts and str(error.__cause__).startswith(READ_AS_MESSAGE):
                error.args = (f"{error}. If it was written for messages, pass --conversational: these rows are text.",)
            raise
        _add_up(self.rewards, results, episodes)
