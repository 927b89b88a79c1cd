"""Write a tiny model and rows for parity, after Tsilivis et al. (2025): `python -m examples.parity FOLDER`.

Pretraining shows mostly the bare answer, which this model cannot learn, and one time in four the chain of running
parities, which it can. Its likeliest reply is then a guess. RL on the final answer alone teaches it to think first.
"""

import json
import operator
import random
from itertools import accumulate
from pathlib import Path
from typing import Any

import tyro

from examples.toy import END, Example, make_tokenizer, pretrain

BITS, ANSWERS = 16, ("even", "odd")
INPUTS = random.Random(0).sample(range(2**BITS), 2**BITS)
HELD_OUT, SEEN = INPUTS[:256], INPUTS[256:]  # neither stage trains on the first


def row(number: int) -> dict[str, str]:
    return {"prompt": f"{number:0{BITS}b}=", "answer": ANSWERS[number.bit_count() % 2]}


def example() -> Example:
    """The answer is the chain's last link."""
    prompt, answer = row(random.choice(SEEN)).values()
    chain = "".join(map(str, accumulate(map(int, prompt[: BITS - 1]), operator.xor)))
    return [(prompt, False), ((chain if random.random() < 0.25 else "") + answer + END, True)]


def last_word(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward. How the reply got there does not count."""
    return [float(reply.endswith(gold)) for reply, gold in zip(completions, answer, strict=True)]


def main(folder: tyro.conf.Positional[Path], seed: int = 0, steps: int = 600) -> None:
    random.seed(seed)
    pretrain(folder, make_tokenizer(["0", "1", "=", *ANSWERS]), example, steps, seed)
    for name, numbers in {"train": SEEN[:4096], "test": HELD_OUT}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in numbers))


if __name__ == "__main__":
    tyro.cli(main)
