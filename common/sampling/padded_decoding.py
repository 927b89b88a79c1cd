"""Decoding on the padded path, through the model's own forward pass and KV cache."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from common.chat.tokenizer import Tokenizer
from common.episodes import Episode
from common.models.packing import padded
from common.models.padded import accepts, decoder_start, image_inputs

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PaddedDecoder:
    """Continues episodes, like `SharedDecoder`. Finished rows keep running, and their logits are dropped.

    It uses the model's own cache behind left padding. With `cached=False` it pads on the right and reads
    the whole sequence again for every token, which is slow but right for any causal model.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: Tokenizer, episodes: Sequence[Episode], cached: bool) -> None:
        self.model, self.tokenizer, self.episodes, self.cached = model, tokenizer, episodes, cached
        self.live = list(range(len(episodes)))
        self.start = decoder_start(model)
        self.rows = [episode.sequence if self.start is None else [self.start] for episode in episodes]
        self.inputs: dict[str, Any] = {}
        if self.start is not None:
            ids, mask = (x.to(model.device) for x in padded([episode.prompt.ids for episode in episodes]))
            self.inputs = {
                "encoder_outputs": model.get_encoder()(input_ids=ids, attention_mask=mask),
                "attention_mask": mask,
            }
        self._read_all()

    def _read_all(self) -> None:
        ids, mask = padded(self.rows, left=self.cached)
        extra = image_inputs(self.model, self.tokenizer, self.episodes, ids)
        self.mask = mask.to(self.model.device)
        self._forward(ids.to(self.model.device), {name: x.to(self.model.device) for name, x in extra.items()})

    def _forward(self, ids: Tensor, extra: dict[str, Any]) -> None:
        model = self.model
        if self.start is not None:
            extra["decoder_input_ids"] = ids
        else:
            # A model without attention masks only the tokens that it is reading now.
            attends = hasattr(self.tokenizer.source.text_config, "num_attention_heads")
            extra |= {"input_ids": ids, "attention_mask": self.mask if attends else self.mask[:, -ids.shape[1] :]}
            deltas = getattr(model.base_model, "rope_deltas", 0)  # how far images moved multi-axis positions
            if self.cached and accepts(model, "position_ids") and deltas is not None:
                extra["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :] + deltas
        if self.cached and accepts(model, "logits_to_keep"):
            extra["logits_to_keep"] = 1
        output = model(**self.inputs, **extra, use_cache=self.cached)
        if self.cached:
            name = next(name for name in CACHE_NAMES if name in output)
            self.inputs[name] = output[name]
        last = [-1 if self.cached else len(self.rows[row]) - 1 for row in self.live]
        self.logits = output.logits[self.live, last].float()

    def advance(self, tokens: Tensor, finished: Sequence[bool]) -> None:
        ids = tokens.new_zeros(len(self.rows), 1)
        ids[self.live, 0] = tokens
        for row, token in zip(self.live, tokens.tolist(), strict=True):
            self.rows[row].append(token)
        self.live = [row for row, done in zip(self.live, finished, strict=True) if not done]
        if self.cached:
            self.mask = F.pad(self.mask, (0, 1), value=1)
            self._forward(ids, {})
        else:
            self._read_all()
