"""A reward function of your own. It gets one list for each column of the data, beside the completions."""

from typing import Any


def short_and_right(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    """Up to 1 for a reply that contains the answer, and less for every further word."""
    pairs = zip(completions, answer, strict=True)
    return [len(gold.split()) / len(reply.split()) if gold.lower() in reply.lower() else 0.0 for reply, gold in pairs]
