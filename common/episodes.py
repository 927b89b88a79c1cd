"""The records that flow from the data, through sampling and scoring, to training."""

import copy
import math
import zlib
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

Message = dict[str, Any]
CALL_FAILED = "tool_call_failed"  # in an episode's `notes`: true or false for each tool call that ran


@dataclass(slots=True)
class Prompt:
    ids: Sequence[int]
    content: str | list[Message] = ""  # as the row gave it: text or messages
    columns: dict[str, Any] = field(default_factory=dict)  # the whole row
    gold: str = ""  # the final answer, if the row has one
    images: Sequence[str | bytes] = ()  # paths, or the contents of image files
    system: str | None = None  # takes the place of any system message in `content`
    options: dict[str, Any] = field(default_factory=dict)  # the chat template's variables, `tools` among them
    held_out: str = ""  # the name of its set, if it is for evaluation
    source: str = ""  # the name of its file or data set
    row: int = 0  # its place among that source's rows, from 1; dropped rows count too
    id: str = ""  # a hash of the row's contents, so the same in any run, on any rank and wherever the row stands

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        """Unpickle. Older checkpoints lack the last fields."""
        for name, value in ({"source": "", "row": 0, "id": ""} | (state[0] or {}) | state[1]).items():
            setattr(self, name, value)


@dataclass(slots=True)
class Episode:
    """A prompt and what followed it, with no padding."""

    prompt: Prompt
    seed: tuple[int, ...] = ()  # decides this episode's random numbers, wherever it is sampled
    ids: list[int] = field(default_factory=list)  # every token after the prompt
    chosen: list[bool] = field(default_factory=list)  # for each of `ids`: the policy's, or the environment's
    sampler_logps: list[float] = field(default_factory=list)  # for each chosen token
    turn_start: int = 0  # where in `ids` the policy's latest turn begins
    turns: list[Message] = field(default_factory=list)  # `ids` as text, for rewards and logs
    finished: bool = False  # ended by a stop token or string, not by a limit
    reward: float = math.nan  # the weighted total; NaN if unscored
    token_rewards: list[float] = field(default_factory=list)  # the same total, spread over the chosen tokens
    scores: dict[str, float] = field(default_factory=dict)  # each reward function's own score
    notes: dict[str, Any] = field(default_factory=dict)  # from rewards' `log_extra`, and which tool calls failed
    limit: int = 0  # the most tokens that the sampler allowed its latest turn; 0 if it was not sampled
    entropies: list[float] = field(default_factory=list)  # at each chosen token, if the token loop recorded them
    rewarded_by: tuple[str, ...] = ()  # the names in `scores` that count in `reward`; the others are only metrics

    @property
    def length(self) -> int:
        """How many tokens the policy chose."""
        return self.chosen.count(True)

    @property
    def group(self) -> Hashable:
        """The same for all episodes of a group. Stored completions have no seed, and share their prompt."""
        return self.seed[:-1] or id(self.prompt)

    @property
    def sequence(self) -> list[int]:
        return [*self.prompt.ids, *self.ids]

    @property
    def chosen_ids(self) -> list[int]:
        return [token for token, chosen in zip(self.ids, self.chosen, strict=True) if chosen]

    @property
    def text(self) -> str:
        return "\n".join(str(turn.get("content") or "") for turn in self.turns)

    @property
    def completion(self) -> str | list[Message]:
        """Text for a text prompt and messages for messages, as reward functions expect."""
        return self.text if isinstance(self.prompt.content, str) else self.turns

    def append(self, token: int, logp: float, entropy: float | None = None) -> None:
        self.ids.append(token)
        self.chosen.append(True)
        self.sampler_logps.append(logp)
        if entropy is not None:
            self.entropies.append(entropy)

    def extend(self, ids: Sequence[int], chosen: bool) -> None:
        """Add tokens that were not sampled here: the environment's, or a stored completion."""
        self.ids += ids
        self.chosen += [chosen] * len(ids)

    def branch(self, number: int) -> Self:
        """A copy in the same group that continues with its own random numbers. Give each branch another number."""
        seed = (*self.seed[:-1], zlib.crc32(repr((self.seed, number, len(self.ids))).encode()))
        return replace(copy.deepcopy(self, {id(self.prompt): self.prompt}), seed=seed)

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        """Unpickle. Older checkpoints lack the last fields, and format version 2 stores some lists as arrays."""
        newer = {"limit": 0, "entropies": [], "rewarded_by": ()}
        for name, value in (newer | (state[0] or {}) | state[1]).items():
            setattr(self, name, value.tolist() if isinstance(value, array) else value)


def token_owners(episodes: Sequence[Episode]) -> Tensor:
    """[N] for each chosen token, in the order of every flat tensor, the number of its episode."""
    return torch.repeat_interleave(torch.tensor([episode.length for episode in episodes]))
