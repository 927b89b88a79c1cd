"""The prompts, batch and rewards that every trainer in a comparison gets."""

import json
import math
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    script: str
    worked_examples: int  # solved problems written before each question
    max_new_tokens: int


WORKLOADS = {
    "grpo-short": Workload("grpo", 0, 256),
    "grpo-long": Workload("grpo", 3, 32),
    "rloo-short": Workload("rloo", 0, 256),
}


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


def read_gsm8k(source: str) -> list[dict[str, str]]:
    if Path(source).is_file():
        return [json.loads(line) for line in Path(source).read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset(source, "main", split="train"))


def prompt_rows(rows: list[dict[str, str]], workload: Workload, count: int, repeat: int) -> list[dict[str, Any]]:
    """Exactly the prompts that a run consumes, so the order in which a trainer draws them does not matter."""
    shots = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows[-3:][: workload.worked_examples])
    return [
        {"prompt": [{"role": "user", "content": shots + row["question"]}], "answer": row["answer"]}
        for row in rows[repeat * count : (repeat + 1) * count]
    ]
