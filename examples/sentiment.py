"""A reward of 0 or 1 for the built-in task `sentiment`: the verdict of a classifier that was tuned on SST-2."""

from functools import cache
from typing import Any

from transformers import pipeline


@cache
def classifier() -> Any:
    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    texts = [opening + rest for opening, rest in zip(prompts, completions, strict=True)]
    return [float(verdict["label"] == "POSITIVE") for verdict in classifier()(texts, batch_size=64)]
