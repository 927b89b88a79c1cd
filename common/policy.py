"""A language model as a policy: episodes in, log-probabilities of the chosen tokens out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.episodes import Episode, Prompt
from common.kernels import logprobs
from common.kernels.attention import PackedLayout
from common.kernels.cpu import linear, pointwise
from common.models import loader, lora, padded, precision
from common.models.loader import LogitTransform, Source
from common.models.packing import Batch, pack, pad
from common.models.planning import plan
from common.sampling.decoding import SharedDecoder
from common.sampling.probe import Probe, block_sparse_problem
from common.sampling.sampler import Decoder, Sampler

# By default a pass has this much room beside the longest prompt, so that completions can share theirs.
DEFAULT_ROOM = {"cpu": 768, "cuda": 4096}
READING_ROOM = 2048  # on a CPU, for a pass without a gradient, which keeps no activations


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a model is loaded and run. The scripts' flags of the same names describe them."""

    longest: int  # the most tokens that an episode can have
    longest_prompt: int = 0
    temperature: float = 1.0
    micro_batch_tokens: int | None = None
    precision: str = "auto"
    fast_path: bool = True
    compile: bool = False
    activation_checkpointing: bool = False
    lora_rank: int = 0
    lora_alpha: float | None = None
    load_in_4bit: bool = False


class Scorer(Protocol):
    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        """[N] over all chosen tokens, on every rank; 0 outside the episodes numbered `which`. All ranks call it."""


class Policy(nn.Module):
    """The module to wrap in DDP or FSDP: the output layer runs inside its forward pass."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, source: Source | None = None) -> None:
        """Loads the tokenizer's model for training or, if there is a `source`, that model frozen."""
        super().__init__()
        frozen, source = source is not None, source or tokenizer.source
        self.source, self.tokenizer, self.settings = source, tokenizer, settings
        self.dtype = ranks.compute_dtype(settings.precision)
        self.budget = settings.micro_batch_tokens or settings.longest_prompt + DEFAULT_ROOM[ranks.platform()]
        lora.check(source, settings.lora_rank)
        self.model = loader.load(source, self.dtype if settings.load_in_4bit else None)
        adapted = lora.attach(self.model, source, settings.lora_rank, settings.lora_alpha)
        self.save_adapter = adapted.save_pretrained if adapted else None
        self.fingerprint = loader.fingerprint(self.model, new_adapter=not source.adapter)
        self._stack = [loader.decoder_layers(self.model)]  # in a list, lest its weights get a second name
        self._choose_path(quiet=frozen)
        precision.extend_autocast(self.model, self.dtype)
        # Other passes round differently. In bfloat16, that would show in the ratio to an unchanged policy.
        roomy = self.fast and self.dtype == torch.float32 and not settings.micro_batch_tokens
        self.reading_budget = max(self.budget, settings.longest_prompt + READING_ROOM) if roomy else self.budget
        if frozen:
            self.requires_grad_(False)
        if frozen or adapted:
            precision.shrink_frozen(self.layers, self.dtype)
        if frozen:
            linear.halve_weights(self.layers)
        else:
            self.sampler = Sampler(self.model, self.dtype, self._decoder, pack=not settings.compile)
        for block in self.blocks():
            forward: Any = type(block).forward
            if settings.compile and self.fast:
                forward = torch.compile(forward, dynamic=True)
            if settings.activation_checkpointing and not frozen:
                # transformers' own switch works only in training mode, which would bring dropout back.
                forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
            if forward is not type(block).forward:
                block.forward = partial(forward, block)

    def _choose_path(self, quiet: bool) -> None:
        settings, name = self.settings, self.source.name
        with loader.visiting_device(self.model, self.blocks()):
            probe = Probe(self.model, self.source, self.tokenizer, tolerance=0.1 if settings.load_in_4bit else 1e-3)
            reason = probe.try_fast_path(settings.longest) if settings.fast_path else "--no-fast-path was given"
            self.fast, self.block_sparse = reason is None, False
            self.cached = self.fast or quiet or probe.cache_works()
        if not self.fast:
            slow = "" if self.cached else " It samples without a cache, which is slow."
            idle = " --compile has no effect there." if settings.compile else ""
            say(f"{name} takes the padded path, because {reason}.{slow}{idle}")
        elif not quiet:
            say(f"{name} takes the fast path.")
        rope = getattr(self.source.text_config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") or self.source.context
        if rope.get("rope_type") == "longrope" and settings.longest > switch:
            say(f"Warning: {name} rescales its positions in any pass past {switch} tokens, so batching matters.")
        if self.fast and ranks.platform() == "cuda":
            problem = block_sparse_problem(self.source.text_config, ranks.device(), self.dtype)
            self.block_sparse = problem is None
            if problem:
                say(f"{name} uses the plain attention kernel, because the block-sparse one failed: {problem}")
        if settings.fast_path and ranks.platform() == "cpu":
            linear.reroute(self.model)
            if not settings.compile:  # the compiler fuses these itself, and would compile each layer anew
                pointwise.fuse(self.model)

    def _decoder(self, model: PreTrainedModel, episodes: Sequence[Episode], new_tokens: int) -> Decoder:
        if self.fast:
            return SharedDecoder(model, episodes, new_tokens, self.budget, self.block_sparse, self.settings.compile)
        return padded.PaddedDecoder(model, self.tokenizer, episodes, self.cached)

    @property
    def layers(self) -> nn.ModuleList:
        return self._stack[0]

    def blocks(self) -> list[nn.Module]:
        """The transformer layers, an encoder's and any copies included: the units that FSDP shards."""
        kinds = {type(layer) for layer in self.layers}
        return [module for module in self.modules() if type(module) in kinds]

    def micro_batches(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> list[Batch]:
        """This rank's passes over the episodes numbered `which` (by default all). Every rank gets as many."""
        starts = [0, *accumulate(episode.length for episode in episodes)]
        numbers = list(range(len(episodes)) if which is None else which)
        encoder = self.source.kind == "encoder-decoder"
        budget = self.budget if torch.is_grad_enabled() else self.reading_budget
        parts = plan([episodes[i] for i in numbers], budget, ranks.world_size(), self.fast, encoder)
        batches = []
        for part in parts[ranks.rank() :: ranks.world_size()]:
            members = [numbers[j] for j in part]
            index = [place for i in members for place in range(starts[i], starts[i + 1])]
            filler = Episode(Prompt([0, 0]), ids=[0], chosen=[False])
            batches.append(self._batch([episodes[i] for i in members] or [filler], index))
        return batches

    def _batch(self, episodes: list[Episode], index: list[int]) -> Batch:
        device = ranks.device()
        inputs: dict[str, Any]
        if self.fast:
            tree, predictors = pack(episodes)
            inputs = {"input_ids": tree.ids[None], "position_ids": tree.positions[None]}
            inputs["layout"] = PackedLayout(tree.ends, device, self.block_sparse)
        else:
            inputs, predictors = pad(episodes, padded.decoder_start(self.model))
        inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        targets = [token for episode in episodes for token in episode.chosen_ids]
        on_device = partial(torch.tensor, dtype=torch.long, device=device)
        sampled = torch.tensor([logp for episode in episodes for logp in episode.sampler_logps], device=device)
        return Batch(episodes, inputs, predictors.to(device), on_device(targets), sampled, on_device(index))

    def autocast(self) -> torch.autocast:
        return torch.autocast(ranks.device().type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        images = padded.image_inputs(self.model, self.tokenizer, batch.episodes, batch.inputs["input_ids"])
        inputs = batch.inputs | {name: x.to(ranks.device()) for name, x in images.items()}
        with self.autocast():
            return padded.logits_and_hidden(self.model, inputs, batch.predictors)

    def hidden_states(self, batch: Batch) -> Tensor:
        """[n, hidden] at the positions that predict the chosen tokens. Call it inside `forward`."""
        if not self.fast:
            return self._padded(batch)[1]
        with self.autocast():
            return self.model.base_model(**batch.inputs, use_cache=False).last_hidden_state[0, batch.predictors]

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities [n], entropies [n] and hidden states [n, hidden]. Call it inside `forward`."""
        temperature = self.settings.temperature
        if not self.fast:
            logits, hidden = self._padded(batch)
            return *logprobs.from_logits(logits / temperature, batch.targets), hidden
        hidden, head, transform = (
            self.hidden_states(batch),
            self.model.get_output_embeddings(),
            LogitTransform.of(self.model),
        )
        options: dict[str, Any] = {"temperature": temperature, "scale": transform.scale, "cap": transform.cap}
        with self.autocast():
            return *logprobs.from_hidden(
                hidden.to(self.dtype), head.weight, head.bias, batch.targets, **options
            ), hidden

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """The log-probabilities [n] of the batch's chosen tokens, and the entropies [n] there."""
        return self.predict(batch)[:2]

    @torch.no_grad()
    def read(
        self, episodes: Sequence[Episode], which: Iterable[int] | None = None, **options: Any
    ) -> tuple[Tensor, ...]:
        """Each output of `forward` as a flat tensor [N] over all chosen tokens. All ranks must call it."""
        batches = self.micro_batches(episodes, which)
        mine = torch.cat([torch.stack(self(batch, **options)) for batch in batches], dim=1)
        flat = mine.new_zeros(len(mine), sum(episode.length for episode in episodes))
        flat[:, torch.cat([batch.index for batch in batches])] = mine
        return tuple(ranks.add_up(flat))

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        return self.read(episodes, which)[0]

    @contextmanager
    def top_layers(self, replacements: nn.ModuleList) -> Iterator[None]:
        """Run the model with other layers in the place of its top ones."""
        stack = self.layers
        first = len(stack) - len(replacements)
        originals = list(stack)[first:]
        try:
            for i, layer in enumerate(replacements, first):
                stack[i] = layer
            yield
        finally:
            for i, layer in enumerate(originals, first):
                stack[i] = layer

    def frozen(self, source: Source) -> "Policy":
        """Another model that is run like this one and never trained."""
        settings = replace(self.settings, lora_rank=source.adapter["r"] if source.adapter else 0)
        return Policy(self.tokenizer, settings, source)

    def reference(self, source: Source | None = None) -> Scorer:
        """`source`, or else the policy before any training. Under a new adapter, that needs no second model."""
        if source is None and self.save_adapter and not self.source.adapter:
            return _AdapterOff(self)
        return self.frozen(source or self.source)


@dataclass
class _AdapterOff:
    policy: Policy

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        with lora.switched_off(self.policy):
            return self.policy.log_probs(episodes, which)
