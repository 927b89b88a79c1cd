"""Sampling with the model's own forward pass and KV cache."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from common import interrupts, ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.episodes import Episode
from common.errors import require
from common.models import patches
from common.models.loader import is_quantised
from common.models.settings import Settings
from common.sampling.decoder import Decoder
from common.sampling.draws import random_numbers

Step = tuple[list[Episode], Tensor, Tensor]  # the live episodes, their logits [live, V], and uniform numbers [live, 2]
PROGRESS_DELAY = 2.0  # seconds of sampling before its progress bar appears


class Sampler:
    """Samples from a copy of the policy's model, which has whole weights in the compute type.

    The copy has no FSDP hooks, so ranks can decode for different lengths without waiting for one another.
    """

    cache_bytes = 0  # of the KV cache for one token, where that is known

    def __init__(self, model: PreTrainedModel, tokenizer: Tokenizer, settings: Settings, cached: bool = True) -> None:
        """`cached` is false for a model whose KV cache cannot be used."""
        self.source, self.tokenizer, self.settings, self.cached = model, tokenizer, settings, cached
        self.dtype = ranks.compute_dtype(settings.precision)
        self._copy: PreTrainedModel | None = None
        self._say_once = cache(say)

    @property
    def model(self) -> PreTrainedModel:
        require(self._copy, "The sampler has a model only inside `current_weights`, which copies `policy.model`.")
        return self._copy

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        """Copy the model as it is now, with its hooks, and free the copy afterwards. All ranks must enter.

        Change no weight inside. The copy shares its memory with the policy in some runs, and not in others.
        """

        def whole(weight: nn.Parameter) -> nn.Parameter:
            if is_quantised(weight):  # frozen and never sharded, so both models share the same tensor
                return weight
            return nn.Parameter(ranks.whole(weight.detach().to(ranks.device(), self.dtype)), requires_grad=False)

        outer, fast_path = self._copy, self.settings.fast_path
        try:
            with torch.no_grad():
                self._copy = patches.with_other_weights(self.source, whole)
                with torch.inference_mode():
                    self._prepare_copy()
                    with fast_path.packed_weights(self._copy) if fast_path else nullcontext():
                        yield
        finally:
            if self._copy is not outer:
                patches.release(self.model)
            self._copy = outer

    def _prepare_copy(self) -> None:
        """The fast sampler changes its copy here."""

    def decode(self, episodes: Sequence[Episode], new_tokens: int, max_rows: int) -> Iterator[Step]:
        """The steps of sampling. After each, append a token to every live episode, and set its `finished`.

        An episode leaves when it has finished or has `new_tokens` more. A later call continues unfinished ones.
        """
        going = []
        for episode in episodes:
            if episode.finished and self.tokenizer.stops(episode):
                episode.limit += new_tokens
            else:
                going.append(episode)
        self._begin(going, new_tokens)
        ends = {id(episode): len(episode.ids) + new_tokens for episode in going}
        tokens, start, hidden = 0, time.perf_counter(), None if ranks.rank() == 0 else True  # None: on a terminal only
        with tqdm(
            desc="Sampling", total=len(going), leave=False, delay=PROGRESS_DELAY, miniters=0, disable=hidden
        ) as bar:
            for live, logits, uniforms in self._steps(going, new_tokens, max_rows):
                yield live, logits, uniforms
                interrupts.check()
                if bar.disable:
                    continue
                tokens += len(live)
                bar.set_postfix_str(f"tokens/s={tokens / (time.perf_counter() - start):.0f}", refresh=False)
                bar.update(sum(episode.finished or len(episode.ids) >= ends[id(episode)] for episode in live))

    def _steps(self, episodes: Sequence[Episode], new_tokens: int, max_rows: int) -> Iterator[Step]:
        """In waves of `max_rows` episodes. Each wave waits until the last one has ended."""
        for start in range(0, len(episodes), max_rows):
            wave = episodes[start : start + max_rows]
            decoder = Decoder(self.model, self.tokenizer, wave, self.cached, self.settings.budget)
            uniforms = random_numbers(wave, new_tokens)
            for t in range(new_tokens):
                live = [wave[i] for i in decoder.live]
                lengths = [len(episode.ids) + 1 for episode in live]
                yield live, decoder.logits, uniforms[decoder.live, t]
                one_each = all(e.finished or len(e.ids) == n for e, n in zip(live, lengths, strict=True))
                require(
                    one_each, "The token loop must add one token in each step. Force tokens between calls of `sample`."
                )
                finished = [episode.finished for episode in live]
                if all(finished) or t + 1 == new_tokens:
                    break
                decoder.advance(torch.tensor([episode.ids[-1] for episode in live], device=ranks.device()), finished)

    def _begin(self, episodes: Sequence[Episode], new_tokens: int) -> None:
        for episode in episodes:
            episode.limit = sum(episode.chosen[episode.turn_start :]) + new_tokens
        if len({(episode.seed, *episode.sequence) for episode in episodes}) < len(episodes):
            fix = "To copy an episode, use `episode.branch(number)`."
            self._say_once(f"Warning: some episodes have the same seed and tokens, so they will sample the same. {fix}")
