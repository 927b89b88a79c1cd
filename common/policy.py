"""A language model as a policy: episodes in, log-probabilities of the chosen tokens out.

Shapes: N tokens chosen in all the episodes, n in one micro-batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode
from common.models import loader, lora, patches
from common.models.loader import Source
from common.models.packing import Batch
from common.models.settings import Settings
from common.models.weights import Weights
from common.sampling.paths import choose_path


class Scorer(Protocol):
    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        """[N] on every rank, with no gradient. Only the episodes numbered `which` are read. All ranks call it."""


class Policy(nn.Module):
    """The module to wrap in DDP or FSDP: the output layer runs inside its forward pass."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, source: Source | None = None) -> None:
        """Loads the tokenizer's model for training or, if there is a `source`, that model frozen."""
        super().__init__()
        frozen = source is not None
        self.source = source or tokenizer.source
        self.tokenizer, self.settings = tokenizer, settings
        self.dtype = ranks.compute_dtype(settings.precision)

        self._weights = Weights(self.source, settings, frozen)
        self.model, self.save_adapter = self._weights.model, self._weights.save_adapter
        self._stack = [loader.decoder_layers(self.model)]  # in a list, or its weights would get a second name
        if frozen:
            self.requires_grad_(False)

        path = choose_path(self.model, self.source, tokenizer, settings, frozen)
        self._pass = path.forward
        self.budget, self.reading_budget = path.budget, path.reading_budget
        self.fast, self.block_sparse, self.cached = path.forward.packed, path.block_sparse, path.cached
        self.cache_bytes = path.cache_elements * self.dtype.itemsize  # for a token

        self._weights.settle()
        if not frozen:
            self.sampler = path.make_sampler(self.model, self.dtype)
        checkpointed = settings.activation_checkpointing and not frozen
        patches.wrap_blocks(self.blocks(), settings.compile and self.fast, checkpointed)

    def loaded(self, block: nn.Module) -> nn.Module:
        """The block with its weights. Under `settings.sharded` they are read only now, and should be sharded next."""
        return self._weights.fill(block)

    @cached_property
    def fingerprint(self) -> str:
        return self._weights.fingerprint()

    def micro_batches(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> list[Batch]:
        """This rank's passes over the episodes numbered `which` (by default all). Every rank gets as many."""
        budget = self.budget if torch.is_grad_enabled() else self.reading_budget
        return self._pass.micro_batches(episodes, range(len(episodes)) if which is None else which, budget)

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """The log-probabilities [n] of the batch's chosen tokens, and the entropies [n] there."""
        return self.predict(batch)[:2]

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities [n], entropies [n] and hidden states [n, hidden]. Call it inside `forward`."""
        with self.autocast():
            return self._pass.predict(batch, self.settings.temperature, self.hidden_states)

    def hidden_states(self, batch: Batch) -> Tensor:
        """[n, hidden] at the positions that predict the chosen tokens. Call it inside `forward`."""
        with self.autocast():
            return self._pass.hidden_states(batch)

    def autocast(self) -> torch.autocast:
        return torch.autocast(ranks.device().type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @torch.no_grad()
    def read(
        self, episodes: Sequence[Episode], which: Iterable[int] | None = None, **options: Any
    ) -> tuple[Tensor, ...]:
        """Each output of `forward` as a flat tensor [N] over all chosen tokens. All ranks must call it.

        Episodes outside `which` get `settings.unread_value`, which `Settings.from_flags` makes NaN.
        """
        batches = self.micro_batches(episodes, which)
        mine = torch.cat([torch.stack(self(batch, **options)) for batch in batches], dim=1)  # [outputs, my tokens]
        flat = mine.new_zeros(len(mine) + 1, sum(episode.length for episode in episodes))  # [outputs + 1, N]
        index = torch.cat([batch.index for batch in batches])
        flat[:-1, index] = mine
        flat[-1, index] = 1
        *outputs, was_read = ranks.add_up(flat)
        return tuple(output.where(was_read > 0, self.settings.unread_value) for output in outputs)

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        return self.read(episodes, which)[0]

    def reference(self, source: Source | None = None) -> Scorer:
        """`source`, or else the policy before any training. Under a new adapter, that needs no second model."""
        if source is None and self.save_adapter and not self.source.adapter:
            return _AdapterOff(self)
        return self.frozen(source or self.source)

    def frozen(self, source: Source) -> "Policy":
        """Another model that is run like this one and never trained."""
        settings = replace(self.settings, lora_rank=source.adapter["r"] if source.adapter else 0, lora_targets=())
        return Policy(self.tokenizer, settings, source)

    @property
    def layers(self) -> nn.ModuleList:
        """The stack of layers that writes the completion."""
        return self._stack[0]

    def blocks(self) -> list[nn.Module]:
        """Those layers, an encoder's and any copies included: the units that FSDP shards."""
        return loader.blocks(self, self.layers)

    @contextmanager
    def top_layers(self, replacements: nn.ModuleList) -> Iterator[None]:
        """Run the model with other layers in the place of its top ones."""
        first = len(self.layers) - len(replacements)
        originals = list(self.layers)[first:]
        try:
            for i, layer in enumerate(replacements, first):
                self.layers[i] = layer
            yield
        finally:
            for i, layer in enumerate(originals, first):
                self.layers[i] = layer


@dataclass
class _AdapterOff:
    policy: Policy

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        with lora.switched_off(self.policy):
            return self.policy.log_probs(episodes, which)
