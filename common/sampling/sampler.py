"""The model that samples: a twin of the policy that borrows its weights, whole and in the compute type.

The twin has no FSDP hooks, so ranks can decode for different lengths without waiting for one another.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import interrupts, ranks
from common.episodes import Episode
from common.fast.cpu import linear
from common.models.loader import is_quantised
from common.sampling.draws import random_numbers

Step = tuple[list[Episode], Tensor, Tensor]  # the live episodes, their logits [live, V], and uniform numbers [live, 2]


class Decoder(Protocol):
    live: list[int]  # which episodes are still going
    logits: Tensor  # [len(live), V] for their next tokens

    def advance(self, tokens: Tensor, finished: Sequence[bool]) -> None:
        """Feed each live row its token, drop the finished rows, and compute the next logits."""


class Sampler:
    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, make_decoder: Callable[..., Decoder], pack: bool
    ) -> None:
        self.source, self.dtype, self.make_decoder, self.pack = model, dtype, make_decoder, pack
        # Quantised weights are frozen and never sharded, so both models simply hold the same ones.
        stand_ins = {
            id(weight): weight if is_quantised(weight) else nn.Parameter(torch.empty(0), False)
            for weight in model.parameters()
        }
        self.model = copy.deepcopy(model, stand_ins).to(ranks.device())

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        """Gather the policy's weights once, and free them afterwards. All ranks must enter."""
        borrowed = {name: weight for name, weight in self.model.named_parameters() if not is_quantised(weight)}
        try:
            with torch.no_grad():
                for name, weight in borrowed.items():
                    weight.data = ranks.whole(self.source.get_parameter(name).detach().to(ranks.device(), self.dtype))
                with linear.packed_weights(self.model) if self.pack else nullcontext(), torch.inference_mode():
                    yield
        finally:
            for weight in borrowed.values():
                weight.data = weight.new_empty(0)

    def decoder(self, episodes: Sequence[Episode], new_tokens: int) -> Decoder:
        """Prefill the episodes, to continue all at once by at most `new_tokens`."""
        return self.make_decoder(self.model, episodes, new_tokens)

    def decode(self, episodes: Sequence[Episode], new_tokens: int, max_rows: int) -> Iterator[Step]:
        """The steps of one turn. After each, append a token to every live episode, and set its `finished`.

        An episode leaves when it has finished or has `new_tokens` more. Here, the next wave then waits for the last.
        """
        for start in range(0, len(episodes), max_rows):
            wave = episodes[start : start + max_rows]
            decoder, uniforms = self.decoder(wave, new_tokens), random_numbers(wave, new_tokens)
            for t in range(new_tokens):
                interrupts.check()
                live = [wave[i] for i in decoder.live]
                yield live, decoder.logits, uniforms[decoder.live, t]
                finished = [episode.finished for episode in live]
                if all(finished) or t + 1 == new_tokens:
                    break
                decoder.advance(torch.tensor([episode.ids[-1] for episode in live], device=ranks.device()), finished)
