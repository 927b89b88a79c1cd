"""Warn at start-up of gold answers that a correct completion would hardly match."""

from collections.abc import Sequence

from common.console import say
from common.episodes import Prompt
from common.errors import brief
from common.extras.answers.matching import is_sentence, is_symbolic, matches_only_as_text


def _warn_of_inexact_golds(prompts: Sequence[Prompt]) -> None:
    """For the rewards that compare text. A correct completion can write a formula or a sentence in many ways."""
    golds = [prompt.gold for prompt in prompts if not matches_only_as_text(prompt.gold)]  # those have had a warning
    symbolic, sentences = [*filter(is_symbolic, golds)], [*filter(is_sentence, golds)]
    if len(symbolic) > len(prompts) / 50:
        cause = f"{len(symbolic):,} of {len(prompts):,} gold answers are symbolic, such as {brief(symbolic[0], 60)}"
        say(f"Warning: {cause}, and match only if written the same way. --reward math_verify compares their values.")
    if len(sentences) > len(prompts) / 50:
        cause = f"{len(sentences):,} of {len(prompts):,} gold answers are sentences, such as {brief(sentences[0], 60)}"
        say(f"Warning: {cause}. A completion's answer must match exactly, word for word.")


def check_golds(train: Sequence[Prompt], held_out: Sequence[Prompt], rewards: Sequence[str]) -> None:
    """For a run in which a reward takes the gold answer. One that has several parts is refused."""
    if unparsed := [prompt.gold for prompt in (*train, *held_out) if matches_only_as_text(prompt.gold)]:
        cause = f"{len(unparsed):,} gold answers, such as {brief(unparsed[0], 60)}, will match only as exact text"
        say(f"Warning: {cause}. Write numbers as 1234.5, and mark a solution's result with #### or \\boxed{{}}.")
    if {"answer", "strict_answer", "finished_answer"} & {*rewards} and "math_verify" not in rewards:
        _warn_of_inexact_golds(train)
