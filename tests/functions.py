"""Rewards and environments that tests name on the command line."""

import asyncio
import os
import random
import signal
import zlib
from pathlib import Path

import numpy as np
import torch


def varied(completion_ids, **_):
    return [zlib.crc32(bytes(i % 256 for i in ids)) % 100 / 100 for ids in completion_ids]


def sometimes_constant(completion_ids, answer, **_):
    scores = varied(completion_ids)
    return [0.1 if int(gold) % 2 else score for score, gold in zip(scores, answer, strict=True)]


def sometimes_unscored(completion_ids, **_):
    return [score if score > 0.3 else None for score in varied(completion_ids)]


def constant(completions, **_):
    return [0.35] * len(completions)


def per_token(completion_ids, **_):
    return [[token % 5 / 5 for token in ids] for ids in completion_ids]


def echo(messages, row):
    reply = messages[-1]["content"]
    return None if len(reply) % 3 == 2 else [{"role": "user", "content": f"{row['answer']}={reply[:2]}"}]


def raises_on_last_rank(completions, **_):
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        return [{}["missing_key"]]
    return [0.0] * len(completions)


def fails(completion_ids, trainer_state, **_):
    """`varied`, but once, in step 4, the last rank sends itself the signal named in FAULT."""
    name, marker = os.environ.get("FAULT", " ").split(" ", 1)
    last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if name and last and trainer_state.global_step == 3 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), getattr(signal, name))
    return varied(completion_ids)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def shout(text: str) -> str:
    """Repeat a text.

    Args:
        text: What to repeat.
    """
    if not text:
        raise ValueError("nothing to shout")
    return text


def typo() -> str:
    """Tell the folder."""
    return os.getcdw()


def reserve(nights: int, note: str | None = None, guests: list[str] | str = "") -> str:
    """Reserve a room.

    Args:
        nights: How many nights.
        note: A note for the desk.
        guests: Their names.
    """
    return "done"


def today() -> str:
    """Tell the date."""
    return "Monday"


class Counter:
    def reset(self, prompt, **row):
        self.count = 0
        return " Count!"

    async def tick(self) -> int:
        """Count one."""
        self.count += 1
        return self.count

    async def get_reward(self):
        return self.count


def counted(environments, completions, **_):
    assert all(isinstance(completion, str) for completion in completions)
    return [10 * environment.count for environment in environments]


def tool_result(messages, row):
    return None if len(messages) > 2 else [{"role": "tool", "name": "add", "content": "seven"}]


def odd(completion_ids, log_metric, **_):
    log_metric("first in the alphabet", 1)
    return [sum(ids) % 2 for ids in completion_ids]


class Quiz:
    def reset(self, **_):
        self._question = "Pi?"
        return self.question

    @property
    def question(self):
        return self._question

    @staticmethod
    def pi() -> float:
        """Look pi up."""
        return 3.14


def maths_only(task, **_):
    return [1.0 if kind == "maths" else None for kind in task]


def code_only(task, **_):
    return [1.0 if kind == "code" else None for kind in task]


def logs_answers(answer, log_metric, **_):
    for value in answer:
        log_metric("answer", int(value))
    return [0.0] * len(answer)


def cancelled(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2:
        raise asyncio.CancelledError
    return varied(completion_ids)


async def out_of_memory(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2:
        raise torch.OutOfMemoryError("in the judge")
    return varied(completion_ids)


class Dice:
    """It draws its task from the global generators, also after it has waited."""

    def __init__(self):
        self.draws = [random.random()]

    async def reset(self, **_):
        await asyncio.sleep(0)
        self.draws += [random.random(), np.random.rand(), torch.rand(1).item()]

    def get_reward(self):
        return sum(self.draws)


def logs_tuple_keys(completion_ids, trainer_state, log_extra, **_):
    log_extra("counts", [{(0, 1) if trainer_state.global_step == 3 else "a": 2}] * len(completion_ids))
    return varied(completion_ids)


def shifted(completion_ids, **_):
    return [score + 5 for score in varied(completion_ids)]


def stretched(completion_ids, **_):
    return [100 * score + 5 for score in varied(completion_ids)]


def drawn(completion_ids, **_):
    return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completion_ids]


def unreliable(completion_ids, **_):
    return [-5.0 if score > 0.5 else None for score in varied(completion_ids)]


def rows_for(word: str) -> list:
    """Look a word up.

    Args:
        word: The word.
    """
    if word == "quit":
        raise SystemExit(3)
    return [(word, lambda: None)] if word else []


def rows_found(completions, conversation, **_):
    results = [[m["content"] for m in messages if m["role"] == "tool"] for messages in (*completions, *conversation)]
    counts = [sum(len(rows) for rows in each if isinstance(rows, list)) for each in results]
    return [10 * a + b for a, b in zip(counts, counts[len(completions) :], strict=False)]
