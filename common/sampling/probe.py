"""Decide at start-up which path a model can take, by comparing each with the model's own forward pass."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import brief, require
from common.kernels.attention import PackedLayout
from common.models import patches
from common.models.loader import LogitTransform, Source
from common.models.packing import merge, pack, pad
from common.models.padded import decoder_start, image_inputs, logits_and_hidden
from common.sampling.engine import Lockstep
from common.sampling.padded_decoding import PaddedDecoder
from common.sampling.runner import Runner

NEW_TOKENS = 3
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "sliding_window_size", "index_topk")


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, expected = (
        logits.nan_to_num(torch.nan, neginf=0).clamp(min=-1e4) for logits in (actual, expected)
    )  # banned tokens
    bound = tolerance * (expected.std() + expected.abs().max() / 100)
    return bool(((actual - expected).abs() <= bound).all())


class Probe:
    """A few short episodes, two of them with one prompt, and the logits that the model gives each alone."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, source: Source, tokenizer: Tokenizer, tolerance: float) -> None:
        self.model, self.source, self.tokenizer, self.tolerance = model, source, tokenizer, tolerance
        # On a GPU, a model may bring kernels of its own, as recurrent layers do, that multiply in TF32.
        self.own_tolerance = max(tolerance, 0.02) if ranks.platform() == "cuda" else tolerance
        self.cache_elements = 0  # for a token on the fast path, once that has been tried
        pool = [i for i in range(min(len(tokenizer.inner), 300)) if i not in tokenizer.placeholder_ids][-20:]
        t = (pool * 20)[:20]
        pairs = [(t[:6], t[6:9]), (t[:6], t[9:12]), (t[:2] + t[12:13], t[13:16])]
        self.episodes = [Episode(Prompt(prompt), ids=reply, chosen=[True] * NEW_TOKENS) for prompt, reply in pairs]
        self.expected = torch.stack([self._alone(episode) for episode in self.episodes])  # [3, NEW_TOKENS, V]
        first = self._alone(Episode(Prompt(t[:6]), ids=t[6:7], chosen=[True]))
        causal = _close(first, self.expected[0, :1], 5 * self.own_tolerance)
        require(causal, f"{source.name} is not a causal language model: later tokens change its predictions.")

    def _alone(self, episode: Episode) -> Tensor:
        inputs, predictors = pad([episode], decoder_start(self.model))
        inputs |= image_inputs(self.model, self.tokenizer, [episode], inputs["input_ids"])
        inputs = {name: x.to(self.model.device) for name, x in inputs.items()}
        return logits_and_hidden(self.model, inputs, predictors.to(self.model.device))[0]

    def _decode(self, make: Callable[[list[Episode]], Any]) -> Tensor:
        decoder = make([Episode(episode.prompt) for episode in self.episodes])
        logits = [decoder.logits]
        for t in range(NEW_TOKENS - 1):
            decoder.advance(torch.tensor([e.ids[t] for e in self.episodes], device=self.model.device), [False] * 3)
            logits.append(decoder.logits)
        return torch.stack(logits, dim=1)

    def _packed(self) -> Tensor:
        model, device = self.model, self.model.device
        tree, predictors = pack(self.episodes)
        ids, positions, layout = (
            tree.ids[None].to(device),
            tree.positions[None].to(device),
            PackedLayout(tree.ends, device),
        )
        hidden = model.base_model(
            input_ids=ids, position_ids=positions, use_cache=False, layout=layout
        ).last_hidden_state
        return LogitTransform.of(model)(model.get_output_embeddings()(hidden[0, predictors])).view_as(self.expected)

    @torch.no_grad()
    def _mismatch(self, tolerance: float, *attempts: Callable[[], Tensor]) -> str | None:
        try:
            agree = all(_close(attempt(), self.expected, tolerance) for attempt in attempts)
        except Exception as error:  # an unknown architecture can fail in any way, and each one means "no"
            return f"a trial pass failed ({brief(error, 100)})"
        return None if agree else "a trial pass differed from its own forward pass"

    def _obstacle(self, longest: int) -> str | None:
        """What a few tokens cannot show."""
        config = self.source.text_config
        if self.source.kind != "causal":
            return f"it is an {self.source.kind} model"
        if type(self.model.get_output_embeddings()) is not nn.Linear:
            return "its output layer is not a plain linear one"
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
            return f"it has layers of the kind {', '.join(sorted(others))}"
        for name in () if kinds == {"full_attention"} else WINDOW_SETTINGS:
            if isinstance(window := getattr(config, name, None), int) and 0 < window < longest:
                return f"its {name} of {window} is shorter than the longest sequence"
        if not self.model.is_backend_compatible():
            return "its attention cannot be replaced"
        return None

    def try_fast_path(self, longest: int) -> str | None:
        """Put the model on the fast path, or leave it as it is and say why not."""
        if reason := self._obstacle(longest):
            return reason
        original = self.model.config._attn_implementation
        patches.install(self.model)
        runner = Runner(self.model, budget=64)
        decoder = partial(Lockstep, runner, new_tokens=NEW_TOKENS)
        reason = self._mismatch(self.tolerance, self._packed, lambda: self._decode(decoder))
        self.cache_elements = runner.cache.elements_per_token
        if reason:
            self.model.set_attn_implementation(original)
        return reason

    def cache_works(self) -> bool:
        """Whether the model's own cache gives the right logits behind left padding."""
        decoder = partial(PaddedDecoder, self.model, self.tokenizer, cached=True)
        return not self._mismatch(self.own_tolerance, lambda: self._decode(decoder))


def block_sparse_problem(config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the block-sparse kernel with the plain one at the model's head shape. None if they agree."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    cap = getattr(config, "attn_logit_softcapping", None)
    generator = torch.Generator().manual_seed(0)
    # Two lengths, since rows change length; with gradients where the kernel has them.
    for tail in (90, 200):
        ends = merge([[0] * 70 + [reply] * tail for reply in (1, 2)]).ends
        shapes = [(1, len(ends), count, size) for count in (heads, key_heads, key_heads)]
        qkv = [torch.randn(shape, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes]
        qkv = [x.requires_grad_(ranks.platform(device) == "cuda") for x in qkv]
        results = []
        try:
            for sparse in (True, False):
                with warnings.catch_warnings(action="ignore"):
                    output = PackedLayout(ends, device, sparse).attend(nn.Module(), *qkv, size**-0.5, cap)
                gradients = torch.autograd.grad(output.square().sum(), qkv) if output.requires_grad else ()
                results.append([x.float() for x in (output, *gradients)])
        except Exception as error:
            return brief(error, 100)
        if any(not (a - b).norm() <= 0.03 * b.norm() for a, b in zip(*results, strict=True)):
            return "it differs from the plain kernel"
    return None
