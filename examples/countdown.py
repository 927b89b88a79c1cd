"""Write rows for Countdown with three numbers: `python -m examples.countdown FOLDER`. The reward is `countdown`.

The demonstrations show only the format: each has the right numbers, in a random order and with random operators.
"""

import json
import random
from itertools import combinations
from pathlib import Path
from typing import Any

import tyro


def always_add(nums: list[list[int]], target: list[int], **_: Any) -> list[float]:
    """A baseline, to be given a weight of 0: the score of adding the numbers, whatever the target."""
    return [float(sum(numbers) == goal) for numbers, goal in zip(nums, target, strict=True)]


def only_adds(completions: list[str], **_: Any) -> list[float]:
    """Also for a weight of 0: whether the model's completion has no other operator than +."""
    return [float("+" in text and not {*text} & {*"-*/"}) for text in completions]


def row(numbers: tuple[int, ...]) -> dict[str, Any]:
    """The target is the numbers' sum with random signs, and is positive."""
    target = 0
    while target <= 0:
        a, b, c = random.sample(numbers, 3)
        target = a + random.choice((b, -b)) + random.choice((c, -c))
    nums = random.sample(numbers, 3)
    return {"prompt": "Make {} from {}, {} and {}.".format(target, *nums), "nums": nums, "target": target}


def guess(numbers: list[int]) -> str:
    a, b, c = random.sample(numbers, 3)
    return f"{a} {random.choice('+-*/')} {b} {random.choice('+-*/')} {c}"


def main(folder: tyro.conf.Positional[Path], seed: int = 0) -> None:
    random.seed(seed)
    rows = [*map(row, random.sample([*combinations(range(1, 51), 3)], 1200))]
    files = {"test": rows[:200], "train": rows[200:]}
    files["demonstrations"] = [{"prompt": x["prompt"], "completion": guess(x["nums"])} for x in files["train"][:64]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in chosen))


if __name__ == "__main__":
    tyro.cli(main)
