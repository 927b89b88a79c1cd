"""Find the completions that fine-tuning imitates: a row's own answer, or the best ones of a scored group."""

import math
from dataclasses import replace

from common.chat.messages import as_messages, text_of
from common.data.columns import Columns, Content, cell
from common.data.readers import Row
from common.episodes import Episode
from common.errors import brief, require
from common.extras.offline.scored import with_history

SHAPES = "A demonstration is a prompt with a `completion` or an `answer`, or `messages` that end with the assistant"


def _conversation(row: Row, columns: Columns) -> Content:
    """The row's prompt, with any final assistant message."""
    return columns.as_dialogue(columns.fill(row))


def _ends_with_answer(row: Row, columns: Columns) -> bool:
    content = _conversation(row, columns)
    return bool(content) and as_messages(content)[-1]["role"] == "assistant" and not columns.has_prefill


def choose_answer(first: Row, columns: Columns, named: str | None) -> None:
    """Set the answer's column: the `named` one, or none if the messages end with the answer, or else a usual one."""
    in_messages = _ends_with_answer(first, columns)
    columns.answer = named or (None if in_messages else columns.answer)
    fix = f"{SHAPES}. Name another column with --answer-column"
    require(columns.answer or in_messages, f"no answer is among {brief(list(first))}. {fix}")


def demonstration(row: Row, columns: Columns) -> tuple[Content, Content, Content]:
    """The prompt that an online script would sample from, and then the prompt and the completion to train on.

    The two prompts differ for a conversation, because all of its assistant turns are trained on.
    """
    question, gold = columns.read(row)
    if columns.answer:
        answer = gold if columns.choices else cell(row, columns.answer)  # a choice is answered with its letter
        prompt, (completion,) = with_history(question, [columns.content(answer, columns.answer, SHAPES)], False)
        return question, prompt, completion
    require(_ends_with_answer(row, columns), f"the messages do not end with the assistant. {SHAPES}")
    messages = as_messages(_conversation(row, columns))
    start = next((i for i, x in enumerate(messages) if i and x["role"] == "assistant"), 0)
    has_answer = text_of(messages[-1]) or messages[-1].get("tool_calls")
    return question, messages[:start], messages[start:] if has_answer else ""


def best_completions(group: list[Episode], highest: float) -> list[Episode]:
    """Those with the group's top reward, now without it. If all are equal, that must be the data's `highest`."""
    top = max(episode.reward for episode in group)
    best = [replace(episode, reward=math.nan) for episode in group if episode.reward == top]
    return best if len(best) < len(group) or top == highest else []
