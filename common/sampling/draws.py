"""Draw tokens from given random numbers, so that a completion depends on neither batching nor ranks."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from common import ranks
from common.console import say
from common.episodes import Episode
from common.kernels.trial import Kernels

FIRST_CANDIDATES = 256  # for a nucleus, which is seldom larger


def random_stream(episode: Episode) -> np.random.Generator:
    """The numbers of the episode's next turn, two for each token."""
    return np.random.default_rng([*episode.seed, len(episode.turns)])


def random_numbers(episodes: Sequence[Episode], tokens: int) -> Tensor:
    """[episodes, tokens, 2] uniform numbers, decided by each episode's seed and turn."""
    numbers = [random_stream(episode).random((tokens, 2)) for episode in episodes]
    return torch.from_numpy(np.stack(numbers)).to(ranks.device())


def _least_kept(best: Tensor, wanted: Tensor) -> Tensor:
    """[R, 1] the one of the sorted probabilities `best` with which their sum reaches `wanted`."""
    ahead = best.cumsum(1) - best
    return best.gather(1, (ahead < wanted).sum(1, keepdim=True) - 1)


def nucleus_edge(probs: Tensor, top_p: float) -> Tensor:
    """[R, 1] the least probability in each row's nucleus. It sorts only as many as it must."""
    wanted, count = top_p * probs.sum(1, keepdim=True), FIRST_CANDIDATES
    while count < probs.shape[1]:
        best = probs.topk(count).values
        if (best.sum(1, keepdim=True) >= wanted).all():
            return _least_kept(best, wanted)
        count *= 16
    best = probs.sort(descending=True).values
    return _least_kept(best, top_p * best.sum(1, keepdim=True))


@cache
def _nucleus_kernel(platform: str) -> Kernels:
    kernels = Kernels()
    if platform == "cuda":
        probs = torch.linspace(0, 9, 64, device=ranks.device())[None].softmax(1)
        if problem := kernels.try_on(lambda: kernels.call("nucleus.edge", nucleus_edge, probs, 0.9)):
            say(f"--top-p uses plain torch, because its Triton kernel failed: {problem}")
    return kernels


def _edge(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    if top_k:
        best = probs.topk(min(top_k, probs.shape[1])).values
        return _least_kept(best, top_p * best.sum(1, keepdim=True))
    if probs.dtype != torch.float32:
        return nucleus_edge(probs, top_p)
    return _nucleus_kernel(ranks.platform(probs.device)).call("nucleus.edge", nucleus_edge, probs, top_p)


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    cdf = weights.cumsum(1, dtype=torch.float64)
    return (cdf[:, :-1] <= uniforms[:, None] * cdf[:, -1:]).sum(1)


def draw(logps: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0, never: Sequence[int] = ()) -> Tensor:
    """One token [R] from each row of `logps` [R, V], with two uniform numbers [R, 2] a row."""
    rows, vocabulary = logps.shape
    # First a block of the vocabulary, then a token in it. One long CDF would be slower, and a rounding error
    # in a likely token would move the edges of thousands of unlikely ones.
    width = math.isqrt(vocabulary)
    padded = logps.new_empty(rows, vocabulary + -vocabulary % width)
    padded[:, vocabulary:].zero_()
    probs = torch.exp(logps.detach(), out=padded[:, :vocabulary])
    for token in never:
        probs[:, token].zero_()
    if top_k or top_p < 1:
        probs.masked_fill_(probs < _edge(probs, top_k, top_p), 0)
    blocks = padded.view(rows, -1, width)
    block = _inverse_cdf(blocks.sum(2), uniforms[:, 0])
    return block * width + _inverse_cdf(blocks[torch.arange(rows, device=probs.device), block], uniforms[:, 1])
