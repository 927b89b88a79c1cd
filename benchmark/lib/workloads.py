"""Rewards and lengths for comparisons of trainers."""

import math
import random
import zlib
from typing import Any


def skewed_lengths(count: int, most: int) -> list[int]:
    """Log-normal, as real completions are, with a median of a quarter of the limit."""
    rng = random.Random(0)
    return [min(math.ceil(rng.lognormvariate(math.log(most / 4), 0.8)), most) for _ in range(count)]


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no trainer can skip one."""
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]


def largest_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A second reward, on a far larger scale."""
    return [float(max(ids)) for ids in completion_ids]


def digits(completions: list[str], **_: Any) -> list[float]:
    """1 for four digits, which a tiny model can learn in a few steps."""
    return [sum(character.isdigit() for character in text) / 4 for text in completions]
