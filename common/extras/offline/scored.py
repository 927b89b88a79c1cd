"""Parse a row of scored data, in any supported format, into a prompt, completions and scores."""

import json
import math
from itertools import repeat, takewhile
from os.path import commonprefix
from typing import Any

from common.chat.messages import as_messages, from_json, normal, text_of
from common.data.columns import Columns, Content, cell, first_present
from common.data.prompts import SETTING_COLUMNS
from common.data.readers import Row
from common.episodes import Message
from common.errors import UserError, brief, require

SCORES = ("reward", "score", "label")  # the columns that may score a flat row
EXAMPLES = {
    "completions": {"prompt": "2+2?", "completions": ["4", "5"], "rewards": [1, 0]},
    "chosen": {"prompt": "2+2?", "chosen": "4", "rejected": "5"},
    "completion": {"prompt": "2+2?", "completion": "4", "reward": 1},
}


def score_of(value: Any) -> float:
    if isinstance(value, str):
        value = {"true": 1, "false": 0, "": None}.get(value.strip().casefold(), value)
    try:
        score = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"a reward must be a number, true or false, not {brief(value, 80)}") from None
    require(not math.isinf(score), "a reward is infinite")
    return score


def _cells(row: Row, shape: str) -> tuple[list[Any], list[float]]:
    """The completions as they are stored, and their scores."""
    if shape == "completions":
        completions, scores = from_json(cell(row, "completions")), from_json(cell(row, "rewards"))
        matching = isinstance(completions, list) and isinstance(scores, list) and len(completions) == len(scores)
        require(matching, "completions and rewards must be lists of the same length")
    elif shape == "chosen":
        completions = [cell(row, "chosen"), cell(row, "rejected")]
        scores = [cell(row, "score_chosen", None), cell(row, "score_rejected", None)]
        if None in scores or "" in scores:
            scores = [1, 0]
    else:
        completions = [cell(row, "completion")]
        score_column = first_present(row, SCORES)
        if not score_column:
            raise UserError("the row has no reward. To fine-tune on its completion, pass --loss-type sft")
        scores = [cell(row, score_column)]
    return completions, [*map(score_of, scores)]


def _shared_turns(conversations: list[list[Message]]) -> list[Message]:
    """The messages that all conversations start with, up to the last one that is not the assistant's."""
    turns = zip(*conversations, strict=False)
    shared = [same[0] for same in takewhile(lambda same: same.count(same[0]) == len(same), turns)]
    while shared and (shared[-1]["role"] == "assistant" or len(shared) == min(map(len, conversations))):
        shared.pop()
    return shared


def _own_prompt(row: Row, contents: list[Any]) -> Content:
    """The prompt of a preference pair that has no prompt column: the common prefix of both sides."""
    chosen, rejected = contents
    require(type(chosen) is type(rejected), "chosen and rejected must both be text, or both be messages")
    prompt: Content
    if isinstance(chosen, str):
        shared = commonprefix(contents)
        # Cut before the last space, because tokenizers join a space to the word that follows.
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
        if (reply := (prompt + " ").rfind("\n\nAssistant: ")) >= 0:
            prompt = prompt[: reply + len("\n\nAssistant:")]
    else:
        prompt = _shared_turns(contents)
    fix = f'Name one of {brief(list(row))} as --prompt "{{column}}"'
    require(prompt, f"chosen and rejected have no common prefix to use as the prompt. {fix}")
    if isinstance(prompt, str):  # two completions may have the same start, while the question is in another column
        for name, value in row.items():
            is_prose = isinstance(value, str) and len(value.split()) > 1 and normal(name) not in SETTING_COLUMNS
            if is_prose and not any(value in side for side in contents):
                cause = f"the prompt may be the column {name!r}, or the common prefix {brief(prompt, 60)}"
                raise UserError(f"{cause}. {fix}, or remove that column")
    return prompt


def with_history(prompt: Content, contents: list[Content], templated: bool) -> tuple[Content, list[Content]]:
    """Move the conversation history into the prompt. Many datasets repeat it at the start of each completion."""
    asked = as_messages(prompt)
    conversations = [x for x in contents if isinstance(x, list) and x and x[0]["role"] != "assistant"]
    if not conversations:
        return prompt, contents
    shared = _shared_turns(conversations)
    if len(conversations) == 1 and conversations[0][: len(asked)] == asked:
        shared = asked
    rests = [x[len(shared) :] if x in conversations else x for x in contents]
    replies = all(rest[0]["role"] == "assistant" for rest in rests if isinstance(rest, list) and rest)
    require(replies, "the completions begin with different questions, so they have no prompt in common")
    if shared == asked:
        return prompt, rests
    system = [message for message in shared if message["role"] == "system"]
    if templated and len(shared) == len(system) + 1:  # --prompt rewords the question
        return system + asked if system and asked[0]["role"] != "system" else prompt, rests
    said = {text_of(message).strip() for message in shared}
    missing = [message for message in asked if text_of(message).strip() not in said]
    return missing + shared if len(shared) > 1 or not missing else prompt, rests


def parse(row: Row, shape: str, columns: Columns) -> tuple[Content, list[Content], list[float]]:
    """The row's prompt, completions and scores. A null completion gets the score NaN."""
    example = f"A row of this kind looks like {json.dumps(EXAMPLES[shape])}"
    try:
        completions, scores = _cells(row, shape)
    except UserError as error:
        raise UserError(f"{error}. {example}") from None
    scores = [math.nan if completion is None else score for completion, score in zip(completions, scores, strict=True)]
    names = ("chosen", "rejected") if shape == "chosen" else repeat(shape)
    fix = f"{example}. Several completions go in `completions`, with their scores in `rewards`"
    contents = [columns.as_dialogue(columns.content(x, name, fix)) for x, name in zip(completions, names, strict=False)]
    if not columns.optional:
        return *with_history(columns.read(row)[0], contents, bool(columns.template)), scores
    if None in completions or not any(contents):  # the end of the prompt cannot be found
        return "", contents, scores
    prompt = _own_prompt(row, contents)
    return prompt, [content[len(prompt) :] for content in contents], scores
