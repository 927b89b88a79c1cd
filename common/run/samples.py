"""Completions for people to read: the rows of sample_groups.jsonl, and text for the terminal and TensorBoard."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from common.chat.messages import as_messages, text_of, with_system
from common.chat.reasoning import thought_of
from common.console import code_block
from common.episodes import Episode, Message

TRAINING_GROUPS, HELD_OUT_GROUPS = 4, 32  # kept of each step and each evaluation, without --save-rollouts
SHOWN = 4  # completions in a text


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


def groups(episodes: Sequence[Episode]) -> Iterator[list[Episode]]:
    """The episodes by group. A group is split if its environments gave it different prompts."""
    for _, members in groupby(episodes, key=lambda episode: episode.group):
        by_prompt: dict[tuple[int, ...], list[Episode]] = {}
        for episode in members:
            by_prompt.setdefault(tuple(episode.prompt.ids), []).append(episode)
        yield from by_prompt.values()


def evenly(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` of the items, evenly spaced, with the first and the last."""
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)] if len(items) > count else [*items]


def plain_turn(turn: Message) -> dict[str, Any]:
    """A message as text, whatever form its chat template wants."""
    calls = [json.dumps(call.get("function", call), default=str) for call in turn.get("tool_calls") or ()]
    extras = {"thought": thought_of(turn), "calls": calls}
    return {"role": turn["role"], "text": text_of(turn)} | {name: value for name, value in extras.items() if value}


def sample_rows(
    step: int, episodes: Sequence[Episode], advantages: Mapping[int, float], held_out: bool, keep_all: bool
) -> Iterator[dict[str, Any]]:
    """One row for each kept group. docs/runs.md has the format."""
    every = list(groups(episodes))
    for group in every if keep_all else evenly(every, HELD_OUT_GROUPS if held_out else TRAINING_GROUPS):
        prompt = group[0].prompt
        messages = with_system(as_messages(prompt.content), prompt.system)
        members = [
            {
                "turns": [*map(plain_turn, episode.turns)],
                "reward": finite(episode.reward),
                "parts": {name: finite(score) for name, score in episode.scores.items()},
                "advantage": finite(advantages.get(id(episode), math.nan)),
                "finished": episode.finished,
                "length": episode.length,
            }
            for episode in group
        ]
        where = {"step": step, "held_out": (prompt.held_out or "held out") if held_out else None, "of": len(every)}
        yield where | {"asked": [*map(plain_turn, messages)], "gold": prompt.gold, "episodes": members}


def _shown(message: Message, limit: int = 2000) -> str:
    turn = plain_turn(message)
    thought = f"(thinking: {turn['thought'][:limit]})" if "thought" in turn else ""
    calls = [f"(call: {call[:limit]})" for call in turn.get("calls", ())]
    return " ".join(filter(None, [thought, turn["text"][:limit], *calls]))


def _question(episode: Episode) -> str:
    return "".join(map(text_of, as_messages(episode.prompt.content)[-1:]))


def some_completions(episodes: Sequence[Episode]) -> str:
    blocks = []
    for episode in episodes[:: max(len(episodes) // SHOWN, 1)][:SHOWN]:
        lines = [f"prompt: {_question(episode)[-500:]}"]
        lines += [f"{turn['role']}: {_shown(turn)}" for turn in episode.turns]
        lines.append(f"reward: {episode.reward:.3g}" + ("" if episode.finished else " (truncated)"))
        blocks.append("\n".join(lines))
    return code_block("\n\n".join(blocks))


def _one_line(text: str, width: int = 90) -> str:
    """Both ends of a long text, because an answer usually comes last."""
    text = text.replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def short_group(step: int, episodes: Sequence[Episode], advantages: Mapping[int, float], offline: bool = False) -> str:
    """A few completions of one group, from worst to best. A group whose rewards differ is preferred."""
    group = max(groups(episodes), key=lambda group: len({finite(episode.reward) for episode in group}) > 1)
    ranked = sorted(group, key=lambda episode: (not math.isnan(episode.reward), finite(episode.reward) or 0))
    gold = f"  (gold: {_one_line(group[0].prompt.gold, 30)})" if group[0].prompt.gold else ""
    header = "  reward  advantage  completion" + (f" ({SHOWN} of {len(group)})" if len(group) > SHOWN else "")
    whose = " of the data, which the model did not write" if offline else ""
    lines = [f"\nStep {step}, one group{whose}: {_one_line(_question(group[0]))}{gold}", header]
    for episode in evenly(ranked, SHOWN):
        text = _one_line(" | ".join(_shown(turn, limit=10**9) for turn in episode.turns))
        advantage = f"{advantages[id(episode)]:+.2f}" if id(episode) in advantages else ""
        reward = "" if math.isnan(episode.reward) else f"{episode.reward:.3g}"
        lines.append(f"{reward:>8}  {advantage:>9}  {text}" + ("" if episode.finished else " (truncated)"))
    return "\n".join(lines)
