"""Decide at start-up which path a model can take, by comparing each with the model's own forward pass."""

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
from common.fast.engine import Lockstep
from common.fast.runner import Runner
from common.fast.sparse_probe import Attention, NotingLayout
from common.models import patches
from common.models.loader import LogitTransform, Source
from common.models.packing import pack, pad
from common.models.padded import decoder_start, hidden_states, image_inputs, logits_and_hidden
from common.sampling.padded_decoding import PaddedDecoder

NEW_TOKENS = 3
TRIAL_WINDOW = 3
LOUDER = 64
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
        self.attentions: set[Attention] = set()  # likewise
        pool = [i for i in range(min(len(tokenizer.inner), 300)) if i not in tokenizer.placeholder_ids][-20:]
        t = (pool * 20)[:20]
        pairs = [(t[:6], t[6:9]), (t[:6], t[9:12]), (t[:2] + t[12:13], t[13:16])]
        self.episodes = [Episode(Prompt(prompt), ids=reply, chosen=[True] * NEW_TOKENS) for prompt, reply in pairs]
        self.expected = torch.stack([self._alone(episode) for episode in self.episodes])  # [3, NEW_TOKENS, V]
        first = self._alone(Episode(Prompt(t[:6]), ids=t[6:7], chosen=[True]))
        causal = _close(first, self.expected[0, :1], 5 * self.own_tolerance)
        require(causal, f"{source.name} is not a causal language model: later tokens change its predictions.")

    def _inputs(self, episode: Episode) -> tuple[dict[str, Tensor], Tensor]:
        inputs, predictors = pad([episode], decoder_start(self.model))
        inputs |= image_inputs(self.model, self.tokenizer, [episode], inputs["input_ids"])
        return {name: x.to(self.model.device) for name, x in inputs.items()}, predictors.to(self.model.device)

    def _alone(self, episode: Episode) -> Tensor:
        return logits_and_hidden(self.model, *self._inputs(episode))[0]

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
        ids, positions = tree.ids[None].to(device), tree.positions[None].to(device)
        layout = NotingLayout(tree.ends, device, self.attentions)
        output = patches.trunk(model)(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)
        hidden = output.last_hidden_state[0, predictors]
        return LogitTransform.of(model)(model.get_output_embeddings()(hidden)).view_as(self.expected)

    @torch.no_grad()
    def _mismatch(self, tolerance: float, *attempts: Callable[[], Tensor]) -> str | None:
        try:
            agree = all(_close(attempt(), self.expected, tolerance) for attempt in attempts)
        except Exception as error:  # an unknown architecture can fail in any way, and each one means "no"
            return f"a trial pass failed ({brief(error, 100)})"
        return None if agree else "a trial pass differed from its own forward pass"

    def _obstacle(self, longest: int) -> str | None:
        """What a few tokens cannot show."""
        if self.source.kind == "encoder-decoder":
            return "it is an encoder-decoder model"
        if not self._has_plain_head():
            return "its output layer is not a plain linear one"
        if others := self._layer_kinds() - {"full_attention", "sliding_attention"}:
            return f"it has layers of the kind {', '.join(sorted(others))}"
        for name in () if self._layer_kinds() == {"full_attention"} else WINDOW_SETTINGS:
            if name != "sliding_window" and (window := self._short_window(name, longest)):
                return f"its {name} of {window} is shorter than the longest sequence"
        if not patches.trunk(self.model).is_backend_compatible():
            return "its attention cannot be replaced"
        return None

    def _has_plain_head(self) -> bool:
        return type(self.model.get_output_embeddings()) is nn.Linear

    def _layer_kinds(self) -> set[str]:
        return set(getattr(self.source.text_config, "layer_types", None) or ())

    def _short_window(self, name: str, longest: int) -> int | None:
        window = getattr(self.source.text_config, name, None)
        return window if isinstance(window, int) and 0 < window < longest else None

    def try_fast_path(self, longest: int) -> str | None:
        """Put the model on the fast path, or leave it as it is and say why not."""
        if reason := self._obstacle(longest):
            return reason
        window = self._short_window("sliding_window", longest)
        if not window:
            return self._try_packed()
        # A few tokens never reach the end of a real window. So try a tiny one, and see that it has an effect.
        with patches.narrowed_window(self.model, TRIAL_WINDOW):
            narrow = Probe(self.model, self.source, self.tokenizer, self.tolerance)
            ignored = window > TRIAL_WINDOW and _close(narrow.expected, self.expected, self.tolerance)
            if ignored and self._layer_kinds() != {"full_attention"}:
                return f"its sliding_window of {window} cannot be checked"
            reason = narrow._try_packed()
        self.cache_elements, self.attentions = narrow.cache_elements, narrow.attentions
        return reason

    def _try_packed(self) -> str | None:
        original = patches.trunk(self.model).config._attn_implementation
        patches.install(self.model)
        runner = Runner(self.model, budget=64)
        decoder = partial(Lockstep, runner, new_tokens=NEW_TOKENS)
        reason = self._mismatch(self.tolerance, self._packed, lambda: self._decode(decoder))
        self.cache_elements = runner.cache.elements_per_token
        if reason:
            patches.trunk(self.model).set_attn_implementation(original)
        return reason

    def head_is_plain(self) -> bool:
        """Whether the logits follow from the output layer's input, weights and `LogitTransform` alone."""

        def through_head() -> Tensor:
            hidden = [hidden_states(self.model, *self._inputs(episode)) for episode in self.episodes]
            return LogitTransform.of(self.model)(self.model.get_output_embeddings()(torch.stack(hidden)))

        if not self._has_plain_head():
            return False
        # An unknown soft cap would hardly show in small logits, and training makes them larger.
        with self.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: LOUDER * logits):
            louder = Probe(self.model, self.source, self.tokenizer, self.tolerance)
            return not louder._mismatch(self.tolerance, through_head)

    def cache_works(self) -> bool:
        """Whether the model's own cache gives the right logits behind left padding, with its rows joined and copied."""
        decoder = partial(PaddedDecoder, self.model, self.tokenizer, cached=True, budget=1)
        return not self._mismatch(self.own_tolerance, lambda: self._decode(decoder))
