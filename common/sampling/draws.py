"""Draw tokens from given random numbers, so that a completion depends on neither batching nor ranks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import ranks
from common.episodes import Episode


def random_numbers(episodes: Sequence[Episode], tokens: int) -> Tensor:
    """[episodes, tokens, 2] uniform numbers, decided by each episode's seed and turn."""
    numbers = [np.random.default_rng([*e.seed, len(e.turns)]).random((tokens, 2)) for e in episodes]
    return torch.from_numpy(np.stack(numbers)).to(ranks.device())


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    cdf = weights.cumsum(1, dtype=torch.float64)
    return (cdf[:, :-1] <= uniforms[:, None] * cdf[:, -1:]).sum(1)


def draw(logps: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0, never: Sequence[int] = ()) -> Tensor:
    """One token [R] from each row of `logps` [R, V], with two uniform numbers [R, 2] a row."""
    probs = logps.exp()
    for token in never:
        probs[:, token] = 0
    rows, vocabulary = probs.shape
    if top_k or top_p < 1:
        best = probs.topk(min(top_k or vocabulary, vocabulary)).values
        ahead = best.cumsum(1) - best
        kept = (ahead < top_p * best.sum(1, keepdim=True)).sum(1, keepdim=True)
        probs = probs.where(probs >= best.gather(1, kept - 1), 0)
    # First a block of the vocabulary, then a token in it. One long CDF would be slower, and a rounding error
    # in a likely token would move the edges of thousands of unlikely ones.
    width = math.isqrt(vocabulary)
    blocks = F.pad(probs, (0, -vocabulary % width)).view(rows, -1, width)
    block = _inverse_cdf(blocks.sum(2), uniforms[:, 0])
    return block * width + _inverse_cdf(blocks[torch.arange(rows, device=probs.device), block], uniforms[:, 1])
