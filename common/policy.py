"""A language model as a policy: episodes in, log-probabilities of the chosen tokens out.

Shapes: N tokens chosen in all the episodes, n in one micro-batch, V tokens in the vocabulary.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import require
from common.kernels import logprobs
from common.models import batches, loader, lora, patches
from common.models.batches import Batch
from common.models.loader import LogitTransform, Source
from common.models.settings import Settings, SpeedUp
from common.models.staging import StagedModel
from common.sampling.probe import choose_path

__all__ = ["Policy", "Scorer", "Settings", "SpeedUp"]


class Scorer(Protocol):
    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        """[N] on every rank, with no gradient. Only the episodes numbered `which` are read. All ranks call it."""


class Policy(nn.Module):
    """The module to wrap in DDP or FSDP. `policy.model` is the transformers model inside it."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, source: Source | None = None) -> None:
        """Loads the tokenizer's model for training or, if there is a `source`, that model frozen."""
        super().__init__()
        frozen = source is not None
        self.source = source = source or tokenizer.source
        self.tokenizer, self.settings = tokenizer, settings
        self.dtype = ranks.compute_dtype(settings.precision)
        self.budget = settings.budget  # the most tokens in a micro-batch
        self.moving_references: list[Policy] = []  # `Run.start` checks that they are saved

        # 1. Load the stock model in float32, with any adapter. A large one gets most of its layers in step 3.
        lora.check(source, settings.lora_rank, settings.lora_alpha)
        settings.check_model(source, frozen)
        self._staged = StagedModel(source) if settings.loads_by_layer(source, frozen) else None
        four_bit = self.dtype if settings.load_in_4bit else None
        self.model = self._staged.model if self._staged else loader.load(source, four_bit)
        self._base_fingerprint = "" if self._staged else loader.fingerprint(self.model, new_adapter=False)
        loader.check_base(source, self._base_fingerprint, settings.load_in_4bit)
        adapted = lora.attach(self.model, source, settings.lora_rank, settings.lora_alpha, settings.lora_targets)
        self.save_adapter = adapted.save_pretrained if adapted else None
        self._fingerprint = "" if self._staged else loader.fingerprint(self.model, new_adapter=not source.adapter)
        layers = loader.decoder_layers(self.model)
        self._layers_name = next((name for name, module in self.model.named_modules() if module is layers), None)
        if frozen:
            self.requires_grad_(False)

        # 2. Try it on a few tokens, to learn how it can be run.
        self.fast, self._head_types, self.sampler = choose_path(self.model, source, tokenizer, settings, frozen)
        self._packing = settings.fast_path if self.fast else None

        # 3. Make the changes that the flags ask for.
        if self._staged:
            self._staged.forget_borrowed()
        patches.use_precision(self.model, layers, self.dtype, shrink=frozen or bool(settings.lora_rank))
        if not settings.sharded:
            for block in self.blocks():
                self.loaded(block)
        patches.wrap_blocks(self.blocks(), settings.compile and self.fast, settings.activation_checkpointing)

    def forward(self, batch: Batch, logits: bool = False) -> Any:
        """The log-probabilities [n] of the batch's chosen tokens, and the entropies [n] there.

        With `logits`, it returns the logits [n, V] instead, in float32 and not yet divided by the temperature.
        """
        return self._logits_and_hidden(batch)[0] if logits else self.predict(batch)[:2]

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities [n], entropies [n] and hidden states [n, hidden]. Call it only inside `forward`."""
        head, temperature = self.model.get_output_embeddings(), self.settings.temperature
        if type(head) not in self._head_types or patches.is_changed(head) or patches.is_changed(self.model):
            logits, hidden = self._logits_and_hidden(batch)  # only the model knows how it makes its logits
            return *logprobs.from_logits(logits / temperature, batch.targets), hidden
        hidden = self.hidden_states(batch)
        # log_softmax(head(hidden) / temperature) at the targets, computed without storing [n, V] in memory.
        options: dict[str, Any] = vars(LogitTransform.of(self.model)) | {"temperature": temperature}
        options["matmul"] = getattr(head, "matmul", nn.functional.linear)
        return *logprobs.from_hidden(hidden.to(self.dtype), head.weight, head.bias, batch.targets, **options), hidden

    def hidden_states(self, batch: Batch) -> Tensor:
        """[n, hidden] at the positions that predict the chosen tokens. Call it only inside `forward`."""
        inputs, predictors = self._inputs(batch)
        with self.autocast(), batches.at_output_layer(self.model, predictors) as hidden:
            self.model(**inputs, use_cache=False)
        return hidden[-1]

    def _logits_and_hidden(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.autocast():
            return batches.logits_and_hidden(self.model, *self._inputs(batch))

    def _inputs(self, batch: Batch) -> tuple[dict[str, Any], Tensor]:
        replaced = batch.made_from is not None and batch.episodes is not batch.made_from
        if replaced or ("layout" in batch.inputs) != self.fast:  # the latter comes from a model on the other path
            batch, targets = self._batch(batch.episodes, []), batch.targets
            require(torch.equal(batch.targets, targets), "A batch's new episodes must have the same chosen tokens.")
        images = batches.image_inputs(self.model, self.tokenizer, batch.episodes, batch.inputs["input_ids"])
        return batch.inputs | images, batch.predictors

    def autocast(self) -> torch.autocast:
        return torch.autocast(ranks.device().type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def micro_batches(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> list[Batch]:
        """This rank's batches of the episodes numbered `which` (by default all). Every rank gets as many."""
        numbers, world = list(range(len(episodes)) if which is None else which), ranks.world_size()
        padded = partial(batches.padded_queue, encoder=self.source.kind == "encoder-decoder")
        queue = self._packing.queue if self._packing else padded
        parts = batches.plan([episodes[i] for i in numbers], self.budget, world, queue)
        starts = [0, *accumulate(episode.length for episode in episodes)]
        filler = Episode(Prompt([0, 0]), ids=[0], chosen=[False])  # a rank with nothing to do must still take part
        mine = []
        for part in parts[ranks.rank() :: world]:
            members = [numbers[j] for j in part]
            index = [place for i in members for place in range(starts[i], starts[i + 1])]
            mine.append(self._batch([episodes[i] for i in members] or [filler], index))
        return mine

    def _batch(self, episodes: Sequence[Episode], index: list[int]) -> Batch:
        if self._packing:
            inputs, predictors = self._packing.inputs(episodes)
        else:
            inputs, predictors = batches.pad(episodes, batches.decoder_start(self.model))
        device = ranks.device()
        return Batch(
            episodes=episodes,
            inputs={name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()},
            predictors=predictors.to(device),
            targets=torch.tensor([token for e in episodes for token in e.chosen_ids], dtype=torch.long, device=device),
            sampler_logps=torch.tensor([logp for e in episodes for logp in e.sampler_logps], device=device),
            index=torch.tensor(index, dtype=torch.long, device=device),
            made_from=episodes,
        )

    @torch.no_grad()
    def read(
        self, episodes: Sequence[Episode], which: Iterable[int] | None = None, **options: Any
    ) -> tuple[Tensor, ...]:
        """Each output of `forward` as a flat tensor [N] over all chosen tokens. All ranks must call it.

        Episodes outside `which` get NaN, which cannot be mistaken for data.
        """
        mine = self.micro_batches(episodes, which)
        parts = []
        for batch in mine:
            ranks.stop_if_interrupted()
            parts.append(torch.stack(self(batch, **options)))
        values = torch.cat(parts, dim=1)  # [outputs, my tokens]
        flat = values.new_zeros(len(values) + 1, sum(episode.length for episode in episodes))  # [outputs + 1, N]
        index = torch.cat([batch.index for batch in mine])
        flat[:-1, index] = values
        flat[-1, index] = 1
        *outputs, was_read = ranks.add_up(flat)
        return tuple(output.where(was_read > 0, torch.nan) for output in outputs)

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        return self.read(episodes, which)[0]

    def reference(self, source: Source | None = None, moving: bool = False) -> Scorer:
        """`source`, or else the policy before any training. Under a new adapter, that needs no second model.

        A `moving` reference is one that you will write to: a second `Policy` with this one's keys and float32 weights.
        """
        if moving:
            require(source is None, "A moving reference starts as the policy. Leave out --reference.")
            other = Policy(self.tokenizer, self.settings).requires_grad_(False)
            other.load_state_dict({name: x for name, x in self.named_parameters() if "lora_" in name}, strict=False)
            self.moving_references.append(other)
            return other
        if source is None and self.save_adapter and not self.source.adapter:
            return _AdapterOff(self)
        return self.frozen(source or self.source)

    def frozen(self, source: Source) -> "Policy":
        """Another model that is run like this one. Never write to it: it may be rounded, and it is not saved."""
        rank = source.adapter["r"] if source.adapter else 0
        settings = replace(
            self.settings, lora_rank=rank, lora_alpha=None, lora_targets=(), activation_checkpointing=False
        )
        return Policy(self.tokenizer, settings, source)

    def loaded(self, block: nn.Module) -> nn.Module:
        """The block with its weights. Under `settings.sharded` they are read only now, and should be sharded next."""
        if self._staged:
            self._staged.fill(block)
        return block

    @cached_property
    def fingerprint(self) -> str:
        return self._staged.fingerprint if self._staged else self._fingerprint

    @property
    def base_fingerprint(self) -> str:
        """Of the starting weights, without any adapter."""
        return self._base_fingerprint or self.fingerprint

    @property
    def layers(self) -> nn.ModuleList:
        """The stack of layers that writes the completion."""
        return self.model.get_submodule(self._layers_name) if self._layers_name else nn.ModuleList()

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
    """Under a new LoRA adapter, the reference is the policy with that adapter switched off."""

    policy: Policy

    def __call__(self, batch: Batch, **options: Any) -> Any:
        with torch.no_grad(), lora.switched_off(self.policy):
            return self.policy(batch, **options)

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        with lora.switched_off(self.policy):
            return self.policy.log_probs(episodes, which)
