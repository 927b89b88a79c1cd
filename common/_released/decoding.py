"""`common.decoding` of release 0.1.0, as a few lines over the paged sampler."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count, islice
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from common.episodes import Episode
from common.fast import paged
from common.fast.cache import KVCache, Prefill
from common.fast.engine import Lockstep
from common.fast.runner import Runner, forward
from common.fast.scheduler import Prefix
from common.kernels.trial import Trial
from common.models.loader import LogitTransform

LENGTH_BUCKET = 128  # no shape depends on a length any more, so neither this nor `static` has an effect


class SharedDecoder(Lockstep):
    def __init__(
        self,
        model: PreTrainedModel,
        episodes: Sequence[Episode],
        new_tokens: int,
        budget: int,
        block_sparse: bool = False,
        static: bool = False,
    ) -> None:
        super().__init__(Runner(model, budget, block_sparse), episodes, new_tokens)


class Cache(KVCache):
    """Pages for prompts of these lengths, and for `rows` completions. Prompt p has the slots from `p * slots`."""

    def __init__(self, prompt_lengths: Tensor, slots: int, rows: int, new_tokens: int) -> None:
        super().__init__()
        numbers = count(paged.SCRATCH_PAGE + 1)
        self.prefixes = [Prefix((0,) * n, [*islice(numbers, paged.pages_for(n))]) for n in prompt_lengths.tolist()]
        self.own_pages = [[*islice(numbers, paged.pages_for(new_tokens))] for _ in range(rows)]
        self.slots = slots
        self.grow(next(numbers))

    def store_prompts(self, layer: int, which: Tensor, paths: Tensor, k: Tensor, v: Tensor) -> None:
        prefixes = [self.prefixes[i] for i in which.tolist()]
        unpadded = [path[: len(prefix.ids)].cpu() for path, prefix in zip(paths, prefixes, strict=True)]
        Prefill(self, prefixes, unpadded, paths, k.device).store(layer, k, v)

    def declare_sizes(self) -> None:
        """The compiler no longer sees the cache, so it has nothing to be told."""


def decode_step(
    model: Any, transform: LogitTransform, cache: Cache, state: Tensor, cursor: Tensor, window: Tensor
) -> Tensor:
    """Logits [R, V] after one more token. `state` [R, 3] holds each row's token, prompt length and slot."""
    tokens = []
    for (token, length, slot), own in zip(state.tolist(), cache.own_pages, strict=False):
        prefix = cache.prefixes[slot // cache.slots]
        tokens.append(paged.Token(token, length + int(cursor), prefix.gap, array("q", prefix.pages + own)))
    hidden = forward(model, cache, Trial(passing=False), len(tokens), paged.page_table(tokens).to(state.device))
    return transform(model.get_output_embeddings()(hidden))


@cache
def compiled_step() -> Callable[..., Tensor]:
    return decode_step
