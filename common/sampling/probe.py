"""Find out at start-up how a model can be run, by comparing each way with its own forward pass on a few tokens."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.episodes import Episode, Prompt
from common.errors import brief, require
from common.models import loader
from common.models.batches import at_output_layer, decoder_start, image_inputs, logits_and_hidden, pad
from common.models.loader import LogitTransform, Source
from common.models.settings import Settings
from common.sampling.decoder import Decoder
from common.sampling.sampler import Sampler

NEW_TOKENS = 3
LOUDER = 64


def choose_path(
    model: PreTrainedModel, source: Source, tokenizer: Tokenizer, settings: Settings, frozen: bool
) -> tuple[bool, tuple[type, ...], Sampler]:
    """Whether the model takes the fast path, the types in which its output layer is a plain matmul, and its sampler."""
    fast_path, dtype = settings.fast_path, ranks.compute_dtype(settings.precision)
    if not frozen:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
        say(f"Running on {device}, in {str(dtype).removeprefix('torch.')}.")
    with _on_device(model):
        probe = Probe(model, source, tokenizer, tolerance=0.1 if settings.load_in_4bit or source.quantised else 1e-3)
        obstacle: str | None
        if not fast_path:
            obstacle = "the fast path is off"
        elif source.kind == "image-text" and settings.images:
            obstacle = "its prompts may have images"
        else:
            obstacle = fast_path.try_to_admit(probe, settings.longest)
        plain_head = not obstacle or probe.head_is_plain()
        cached = not obstacle or probe.cache_works()
    if fast_path:
        fast_path.patch(model)
    head_types = (nn.Linear, type(model.get_output_embeddings())) if plain_head else ()
    if fast_path and not obstacle:
        if not frozen:
            say(f"{source.name} takes the fast path.")
        return True, head_types, fast_path.sampler(probe, settings)

    slow = "" if cached or frozen else " It samples without a cache, which is slow."
    large = "" if plain_head else " A forward pass holds all its logits."
    idle = " --compile has no effect there." if settings.compile else ""
    say(f"{source.name} takes the padded path, because {obstacle}.{slow}{large}{idle}")
    return False, head_types, Sampler(model, tokenizer, settings, cached)


@contextmanager
def _lent(tensors: Iterable[Tensor]) -> Iterator[None]:
    homes = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in homes:
            tensor.data = data.to(ranks.device())
        yield
    finally:
        for tensor, data in homes:
            tensor.data = data


@contextmanager
def _on_device(model: PreTrainedModel) -> Iterator[None]:
    """Compute on this rank's device in true float32, and leave the model where it is.

    A layer is on the device only while it runs, since a model that is yet to be sharded may not fit.
    """
    blocks = loader.blocks(model, loader.decoder_layers(model))
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    the_rest = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor not in in_blocks]
    with _lent(the_rest), ExitStack() as undo, ExitStack() as running:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # as in NVIDIA's containers. It rounds too much
            undo.callback(torch.set_float32_matmul_precision, "high")
            torch.set_float32_matmul_precision("highest")
        for block in blocks:
            arrive = block.register_forward_pre_hook(lambda block, _: running.enter_context(_lent(block.parameters())))
            undo.enter_context(arrive)
            undo.enter_context(block.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield


def same_logits(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, expected = (x.nan_to_num(torch.nan, neginf=0).clamp(min=-1e4) for x in (actual, expected))  # banned tokens
    bound = tolerance * (expected.std() + expected.abs().max() / 100)
    return bool(((actual - expected).abs() <= bound).all())


class Probe:
    """A few short episodes, two of them with one prompt, and the logits that the model gives each alone."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, source: Source, tokenizer: Tokenizer, tolerance: float) -> None:
        self.model, self.source, self.tokenizer, self.tolerance = model, source, tokenizer, tolerance
        # On a GPU, a model may bring kernels of its own, as recurrent layers do, that multiply in TF32.
        self.own_tolerance = max(tolerance, 0.02) if ranks.platform() == "cuda" else tolerance
        self.cache_elements = 0  # in the fast path's KV cache for a token, once that path has been tried
        pool = [i for i in range(min(len(tokenizer.inner), 300)) if i not in tokenizer.placeholder_ids][-20:]
        t = (pool * 20)[:20]
        pairs = [(t[:6], t[6:9]), (t[:6], t[9:12]), (t[:2] + t[12:13], t[13:16])]
        self.episodes = [Episode(Prompt(prompt), ids=reply, chosen=[True] * NEW_TOKENS) for prompt, reply in pairs]
        self.expected = torch.stack([self._alone(episode) for episode in self.episodes])  # [3, NEW_TOKENS, V]
        first = self._alone(Episode(Prompt(t[:6]), ids=t[6:7], chosen=[True]))
        causal = same_logits(first, self.expected[0, :1], 5 * self.own_tolerance)
        require(causal, f"{source.name} is not a causal language model: later tokens change its predictions.")

    def _inputs(self, episode: Episode) -> tuple[dict[str, Tensor], Tensor]:
        inputs, predictors = pad([episode], decoder_start(self.model))
        inputs = {name: x.to(self.model.device) for name, x in inputs.items()}
        images = image_inputs(self.model, self.tokenizer, [episode], inputs["input_ids"])
        return inputs | images, predictors.to(self.model.device)

    def _alone(self, episode: Episode) -> Tensor:
        return logits_and_hidden(self.model, *self._inputs(episode))[0]

    def decoded(self, make: Callable[[list[Episode]], Any]) -> Tensor:
        """The logits that a decoder gives the episodes, token by token."""
        decoder = make([Episode(episode.prompt) for episode in self.episodes])
        logits = [decoder.logits]
        for t in range(NEW_TOKENS - 1):
            decoder.advance(torch.tensor([e.ids[t] for e in self.episodes], device=self.model.device), [False] * 3)
            logits.append(decoder.logits)
        return torch.stack(logits, dim=1)

    @torch.no_grad()
    def mismatch(self, tolerance: float, *attempts: Callable[[], Tensor]) -> str | None:
        try:
            agree = all(same_logits(attempt(), self.expected, tolerance) for attempt in attempts)
        except Exception as error:  # an unknown architecture can fail in any way, and each one means "no"
            return f"a trial pass failed ({brief(error, 100)})"
        return None if agree else "a trial pass differed from its own forward pass"

    def cache_works(self) -> bool:
        """Whether `Decoder` can join and copy the rows of this model's cache."""
        decoder = partial(Decoder, self.model, self.tokenizer, cached=True, budget=1)
        return not self.mismatch(self.own_tolerance, lambda: self.decoded(decoder))

    def head_is_plain(self) -> bool:
        """Whether the logits follow from the output layer's input, its weights and `LogitTransform` alone."""
        head = self.model.get_output_embeddings()

        def through_head(episode: Episode) -> Tensor:
            inputs, predictors = self._inputs(episode)
            with at_output_layer(self.model, predictors) as hidden:
                self.model(**inputs, use_cache=False)
            return LogitTransform.of(self.model)(head(hidden[-1]))

        if type(head) is not nn.Linear:
            return False
        # An unknown soft cap would hardly show in small logits, and training makes them larger.
        with head.register_forward_hook(lambda _, __, logits: LOUDER * logits):
            louder = Probe(self.model, self.source, self.tokenizer, self.tolerance)
            return not louder.mismatch(self.tolerance, lambda: torch.stack([*map(through_head, self.episodes)]))
