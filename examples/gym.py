"""Write a task of reasoning-gym (Stojanovski et al., 2025) as JSONL: `python -m examples.gym FOLDER --task NAME`.

The files are train, demonstrations (its first rows), test, and harder, a test at a setting that is not trained on.
"""

import json
from pathlib import Path
from statistics import mode
from typing import Any

import tyro

from common.errors import UserError, import_extra, require

# For each task, options that make it easy enough for a small model, and those that change in the harder test.
TASKS: dict[str, tuple[dict[str, int], dict[str, int]]] = {
    "word_sequence_reversal": ({"min_words": 3, "max_words": 4}, {"min_words": 5, "max_words": 5}),
    "word_sorting": ({"min_words": 3, "max_words": 3}, {"min_words": 4, "max_words": 4}),
    "spell_backward": ({"min_word_len": 3, "max_word_len": 4}, {"min_word_len": 5, "max_word_len": 5}),
    "chain_sum": ({"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}, {"min_terms": 3, "max_terms": 3}),
}
TRAIN, DEMONSTRATIONS, TEST, HARDER = 2000, 32, 200, 100


def exact(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward. The package's own scorer gives partial credit: `17` gets 0.5 when the answer is `1`."""
    return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]


def constant(commonest: list[str], answer: list[str], **_: Any) -> list[float]:
    """A baseline, to be given a weight of 0: the score of the best answer that ignores the question."""
    return exact(commonest, answer)


def problems(task: str, options: dict[str, int], count: int, seed: int) -> list[tuple[str, str]]:
    """Questions and their answers, without repeats, so that a split holds no question twice."""
    package = import_extra("reasoning_gym", "reasoning-gym", "examples/gym.py")
    # The package seeds its item i with seed + i, so nearby seeds would share nearly all their items.
    items = package.create_dataset(task, size=count, seed=seed * 1_000_000, **options)
    return [*{item["question"].strip(): item["answer"] for item in items}.items()]


def main(folder: tyro.conf.Positional[Path], task: str = "word_sequence_reversal", seed: int = 0) -> None:
    require(task in TASKS, f"Choose --task from {', '.join(TASKS)}, or add it to TASKS in examples/gym.py.")
    easy, harder = TASKS[task]
    found = problems(task, easy, TEST + TRAIN, seed)
    test, train = found[:TEST], found[TEST:]
    files = {"train": train, "demonstrations": train[:DEMONSTRATIONS], "test": test}
    files["harder"] = problems(task, easy | harder, HARDER, seed)
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in files.items():
        commonest = mode(answer for _, answer in pairs)
        rows = [{"question": question, "answer": answer, "commonest": commonest} for question, answer in pairs]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
