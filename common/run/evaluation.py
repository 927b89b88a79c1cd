"""Evaluation metrics: pass@k, the standard error, what was scored, and the split by held-out set."""

import math
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean, stdev

from common.data.held_out import problem
from common.episodes import Episode, Prompt


def held_out_sets(prompts: Sequence[Prompt]) -> dict[str, list[int]]:
    """The prompts' indices for each metric prefix: `eval/` for all, and `eval/NAME/` if there are several sets."""
    sets: dict[str, list[int]] = {}
    for number, prompt in enumerate(prompts):
        sets.setdefault(f"eval/{prompt.held_out}/", []).append(number)
    return {"eval/": list(range(len(prompts)))} | (sets if len(sets) > 1 else {})


def _rows(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Each row's samples. They stay together, even if an environment gave them different prompts."""
    return [list(samples) for _, samples in groupby(episodes, key=lambda episode: episode.group)]


def _scored(episode: Episode, name: str) -> bool:
    return not math.isnan(episode.scores.get(name, math.nan))


def ambiguous_totals(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes whose total leaves out a reward function that may have failed on them.

    None is taken to mean "another task" only if the function scores something, and all or none of each row's samples.
    One sample shows no such pattern, so then it must score all or none of each set.
    """
    units = _rows(episodes)
    if len(units) == len(episodes):
        units = [list(members) for _, members in groupby(episodes, key=lambda episode: episode.prompt.held_out)]
    doubtful = []
    for name in {name for episode in episodes for name in episode.rewarded_by}:
        patterns = [{_scored(episode, name) for episode in unit} for unit in units]
        if {True, False} in patterns or {True} not in patterns:
            doubtful.append(name)
    return [e for e in episodes if not math.isnan(e.reward) and not all(_scored(e, name) for name in doubtful)]


def what_was_scored(episodes: Sequence[Episode]) -> dict[str, float]:
    """The number of rows that have a total, and the share of the completions that each reward function scored."""
    metrics: dict[str, float] = {"rows": sum(any(not math.isnan(e.reward) for e in row) for row in _rows(episodes))}
    for name in {name for episode in episodes for name in episode.rewarded_by}:
        metrics[f"reward/{name}/scored"] = fmean(_scored(episode, name) for episode in episodes)
    return metrics


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, are not all wrong (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def over_prompts(episodes: Sequence[Episode]) -> dict[str, float]:
    """pass@k, the shares of prompts by how often they are solved, and the standard error.

    The last uses each prompt's mean, since its samples are not independent. All weight each prompt equally, even if
    it has several rows. The mean reward weights each row equally.
    """
    groups: dict[object, list[Episode]] = {}
    for row in _rows(episodes):
        groups.setdefault(problem(row[0].prompt), []).extend(row)
    scored = [[episode.reward for episode in group if not math.isnan(episode.reward)] for group in groups.values()]
    means = [fmean(rewards) for rewards in scored if rewards]
    metrics = {"reward/stderr": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else math.nan}
    if not all(episode.scores for episode in episodes):  # no reward function has been called
        return metrics
    counts = []  # for each prompt: how many completions the first reward scored, and how many of them passed
    for group in groups.values():
        scores = [next(iter(episode.scores.values())) for episode in group]
        counts.append((sum(not math.isnan(score) for score in scores), sum(score >= 1 for score in scores)))
    most = min(len(group) for group in groups.values())
    for k in sorted({most, *(2**i for i in range(most.bit_length()))}):
        chances = [pass_at(k, samples, passed) for samples, passed in counts if samples >= k]
        metrics[f"pass@{k}"] = fmean(chances) if chances else math.nan
    if most > 1:  # RL learns only from prompts whose samples differ
        rates = [passed / samples for samples, passed in counts if samples]
        kinds = {"always_solved": lambda x: x == 1, "never_solved": lambda x: x == 0, "mixed": lambda x: 0 < x < 1}
        metrics |= {name: fmean(map(is_kind, rates)) if rates else math.nan for name, is_kind in kinds.items()}
        metrics["varying_groups"] = fmean(len({*rewards}) > 1 for rewards in scored)
    return metrics
