"""The rewards that `--reward` knows by name. They take their inputs as a user's function does."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from common.chat.messages import as_messages, text_of
from common.chat.reasoning import THINK
from common.episodes import Message
from common.errors import import_extra, require
from common.extras.answers import matching
from common.rewards.arithmetic import arithmetic

Conversations = list[list[Message]]


def _replies(conversation: Conversations, prompt_text: Sequence[str]) -> list[str]:
    """The last assistant turn of each conversation. If the prompt ends with <think>, that tag is prepended."""
    replies = []
    for messages, prompt in zip(conversation, prompt_text or [""] * len(conversation), strict=True):
        reply = next(message["content"] for message in reversed(messages) if message["role"] == "assistant")
        replies.append(THINK.open + reply if prompt.rstrip().endswith(THINK.open) else reply)
    return replies


def _answers(conversation: Conversations, prompt_text: Sequence[str]) -> list[str]:
    """Each completion without its reasoning. A completion whose reasoning never closes has no answer."""
    return [THINK.split(reply)[1] for reply in _replies(conversation, prompt_text)]


def _cases(
    conversation: Conversations, gold_answer: list[str], prompt_text: Sequence[str], finished: Sequence[bool]
) -> Iterator[tuple[str, str, str, bool]]:
    """Each completion without its reasoning, its gold answer, what the user wrote, and whether it finished."""
    questions = ["\n".join(text_of(m) for m in messages if m["role"] == "user") for messages in conversation]
    finished = finished or [True] * len(conversation)
    return zip(_answers(conversation, prompt_text), gold_answer, questions, finished, strict=True)


def answer(
    conversation: Conversations, gold_answer: list[str], prompt_text: Sequence[str] = (), finished: Sequence[bool] = ()
) -> list[float]:
    """1 if the gold answer is the marked one, else the stated one, else a finished completion's concluding number."""
    return [
        float(matching.is_correct(reply, gold, question=question, finished=done))
        for reply, gold, question, done in _cases(conversation, gold_answer, prompt_text, finished)
    ]


def strict_answer(conversation: Conversations, gold_answer: list[str], prompt_text: Sequence[str] = ()) -> list[float]:
    """1 if the gold answer follows `####`, or is in `\\boxed{}` or answer tags."""
    pairs = zip(_answers(conversation, prompt_text), gold_answer, strict=True)
    return [float(matching.is_correct(reply, gold, strict=True)) for reply, gold in pairs]


def finished_answer(
    conversation: Conversations, gold_answer: list[str], finished: list[bool], prompt_text: Sequence[str] = ()
) -> list[float]:
    """`answer`, but 0 for a truncated completion."""
    scores = answer(conversation, gold_answer, prompt_text)
    return [score if done else 0.0 for score, done in zip(scores, finished, strict=True)]


def think_format(conversation: Conversations, prompt_text: list[str], prompts: Sequence[Any] = ()) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` and nothing else. The prompt may have opened the first tag."""
    scores = []
    for i, reply in enumerate(_replies(conversation, prompt_text)):
        if prompts and as_messages(prompts[i])[-1]["role"] == "assistant":  # the completion already has the row's tag
            reply = reply.replace(THINK.open * 2, THINK.open, 1)
        parts = re.split(r"(</?think>|</?answer>)", reply)
        in_order = parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
        scores.append(float(in_order and not "".join(parts[0::4]).strip()))
    return scores


def countdown(
    conversation: Conversations, nums: list[Any], target: list[Any], prompt_text: Sequence[str] = ()
) -> list[float]:
    """1 for an expression that uses each of the row's `nums` once and equals its `target`."""
    scores = []
    for reply, numbers, goal in zip(_answers(conversation, prompt_text), nums, target, strict=True):
        marked = matching.tagged(reply) or matching.boxed(reply) or [reply.strip().rpartition("\n")[2]]
        result = arithmetic(marked[-1].partition("=")[0])
        allowed = sorted(int(n) for n in re.findall(r"\d+", json.dumps(numbers)))  # a list, or a table's cell
        scores.append(float(result is not None and result[0] == Fraction(goal) and sorted(result[1]) == allowed))
    return scores


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft penalty: from 0, down to -1 over the last `buffer` tokens before the limit."""
    return -min(max(0, length - (limit - buffer)) / buffer, 1)


def overlong(completion_ids: list[list[int]], max_tokens: list[int]) -> list[float]:
    """The soft penalty over the last fifth of the limit, as in DAPO."""
    pairs = zip(completion_ids, max_tokens, strict=True)
    return [overlong_penalty(len(ids), limit, max(limit // 5, 1)) for ids, limit in pairs]


def math_verify(
    conversation: Conversations, gold_answer: list[str], prompt_text: Sequence[str] = (), finished: Sequence[bool] = ()
) -> list[float | None]:
    """1 if the answer equals the gold one symbolically. Unscored if the gold one is not mathematics."""
    library = import_extra("math_verify", "math-verify", "--reward math_verify")
    # Parse LaTeX only. math-verify passes plain expressions to sympy's parser, which calls `eval` on them.
    parse = partial(library.parse, extraction_config=[library.LatexExtractionConfig()], fallback_mode="no_fallback")
    scores: list[float | None] = []
    for reply, gold, question, done in _cases(conversation, gold_answer, prompt_text, finished):
        # The library takes a list of golds, and accepts a match with any of them.
        expected = [value for name in matching.gold_names(gold) for value in parse(f"\\boxed{{{name.strip('$')}}}")]
        given = matching.as_latex(reply, question, done)
        scores.append(float(library.verify(expected, parse(given))) if expected else None)
    return scores


REWARDS: dict[str, Callable[..., Any]] = {
    reward.__name__: reward
    for reward in (answer, strict_answer, finished_answer, think_format, countdown, overlong, math_verify)
}


def load_reward(name: str) -> Callable[..., Any]:
    choices = f"Use one of {', '.join(REWARDS)}, none, file.py:function, module:function or model:ID[:LABEL]."
    require(name in REWARDS, f"--reward {name} is unknown. {choices}")
    if name == "math_verify":
        import_extra("math_verify", "math-verify", "--reward math_verify")
    return REWARDS[name]
