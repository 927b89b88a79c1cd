"""Choose, once, how a model is run: a pass for training, and the sampler that goes with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.episodes import Episode
from common.fast.engine import Engine
from common.fast.sparse_probe import block_sparse_problem
from common.models import loader
from common.models.loader import Source
from common.models.passes import PackedPass, PaddedPass, Pass, WholeLogitsPass
from common.models.settings import Settings
from common.sampling.padded_decoding import PaddedDecoder
from common.sampling.probe import Probe
from common.sampling.sampler import Decoder, Sampler

# By default a pass has this much room beside the longest prompt, so that completions can share theirs.
DEFAULT_ROOM = {"cpu": 768, "cuda": 4096}
READING_ROOM = 2048  # on a CPU, for a pass without a gradient, which keeps no activations


@dataclass(frozen=True)
class Path:
    forward: Pass
    make_sampler: Callable[[PreTrainedModel, torch.dtype], Sampler]
    budget: int  # tokens in a pass
    reading_budget: int  # tokens in a pass without a gradient
    block_sparse: bool = False  # whether attention is FlexAttention's
    cached: bool = True  # whether sampling has a KV cache
    cache_elements: int = 0  # in it for a token, where that is known


def choose_path(model: PreTrainedModel, source: Source, tokenizer: Tokenizer, settings: Settings, frozen: bool) -> Path:
    """The fast path if the model passes a trial on it, and otherwise the padded one."""
    with loader.visiting_device(model, loader.blocks(model, loader.decoder_layers(model))):
        rounded = settings.load_in_4bit or source.quantised
        probe = Probe(model, source, tokenizer, tolerance=0.1 if rounded else 1e-3)
        obstacle = _ruled_out(source, settings) or probe.try_fast_path(settings.longest)
        cached = not obstacle or frozen or probe.cache_works()
        plain_head = not obstacle or probe.head_is_plain()
    _warn_of_rescaled_positions(source, settings.longest)
    budget = settings.micro_batch_tokens or settings.longest_prompt + DEFAULT_ROOM[ranks.platform()]
    if obstacle:
        slow = "" if cached else " It samples without a cache, which is slow."
        large = "" if plain_head else " A pass holds all its logits."
        idle = " --compile has no effect there." if settings.compile else ""
        say(f"{source.name} takes the padded path, because {obstacle}.{slow}{large}{idle}")
        kind = PaddedPass if plain_head else WholeLogitsPass
        return _padded_path(kind(model, ranks.compute_dtype(settings.precision), tokenizer), tokenizer, budget, cached)
    if not frozen:
        say(f"{source.name} takes the fast path.")
    return _fast_path(probe, settings, budget)


def _ruled_out(source: Source, settings: Settings) -> str | None:
    if not settings.fast_path:
        return "--no-fast-path was given"
    return "its prompts may have images" if source.kind == "image-text" and settings.images else None


def _padded_path(forward: Pass, tokenizer: Tokenizer, budget: int, cached: bool) -> Path:
    def make_decoder(twin: PreTrainedModel, episodes: Sequence[Episode], new_tokens: int) -> Decoder:
        return PaddedDecoder(twin, tokenizer, episodes, cached, budget)

    return Path(forward, partial(Sampler, make_decoder=make_decoder, pack=True), budget, budget, cached=cached)


def _fast_path(probe: Probe, settings: Settings, budget: int) -> Path:
    model, source, dtype = probe.model, probe.source, ranks.compute_dtype(settings.precision)
    block_sparse = False
    if ranks.platform() == "cuda":
        problem = block_sparse_problem(source.text_config, ranks.device(), dtype, probe.attentions)
        block_sparse = problem is None
        if problem:
            say(f"{source.name} uses the plain attention kernel, because the block-sparse one failed: {problem}")

    # Passes of other sizes round differently. In bfloat16, that would show in the ratio to an unchanged policy.
    reading_budget = budget
    if dtype == torch.float32 and not settings.micro_batch_tokens:
        reading_budget = max(budget, settings.longest_prompt + READING_ROOM)

    make_sampler = partial(
        Engine,
        budget=budget,
        block_sparse=block_sparse,
        cache_elements=probe.cache_elements,
        longest=settings.longest,
        many_turns=settings.many_turns,
    )
    forward = PackedPass(model, dtype, block_sparse)
    return Path(forward, make_sampler, budget, reading_budget, block_sparse, cache_elements=probe.cache_elements)


def _warn_of_rescaled_positions(source: Source, longest: int) -> None:
    rope = getattr(source.text_config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") or source.context
    if rope.get("rope_type") == "longrope" and longest > switch:
        say(f"Warning: {source.name} rescales its positions in any pass past {switch} tokens, so batching matters.")
