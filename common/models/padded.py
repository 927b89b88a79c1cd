"""What a model's own forward pass needs and gives, for every kind of model."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from common.episodes import Episode, Prompt
from common.models.loader import Source


class ImageReader(Protocol):
    """The part of a Tokenizer that deals with images."""

    source: Source

    def pixels(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]: ...


def decoder_start(model: PreTrainedModel) -> int | None:
    """The token from which an encoder-decoder starts to write; None for other models."""
    if not model.config.is_encoder_decoder:
        return None
    start = getattr(model.config, "decoder_start_token_id", None)
    return model.generation_config.decoder_start_token_id if start is None else start


def accepts(model: PreTrainedModel, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def image_inputs(
    model: PreTrainedModel, tokenizer: ImageReader, episodes: Sequence[Episode], ids: Tensor
) -> dict[str, Tensor]:
    """What an image-text model needs beside the ids; nothing for other models."""
    if tokenizer.source.kind != "image-text":
        return {}
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None  # Qwen2-VL would carry the last batch's positions over to this one
    inputs = tokenizer.pixels([episode.prompt for episode in episodes])
    for name in ("mm_token_type_ids", "token_type_ids"):
        if accepts(model, name):
            inputs[name] = (ids == model.config.image_token_id).long()
    return inputs


def hidden_states(model: PreTrainedModel, inputs: dict[str, Tensor], predictors: Tensor) -> Tensor:
    """What the output layer would read at the predictors [n, hidden]. It is given no token."""
    seen: list[Tensor] = []

    def nothing(_: Any, args: tuple[Tensor, ...]) -> Tensor:
        seen.append(args[0].flatten(0, 1)[predictors])
        return args[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(nothing):
        model(**inputs, use_cache=False)
    return seen[-1]


def logits_and_hidden(model: PreTrainedModel, inputs: dict[str, Tensor], predictors: Tensor) -> tuple[Tensor, Tensor]:
    """The model's logits [n, V] at the predictors, and what its output layer read there [n, hidden]."""
    seen: list[Tensor] = []

    def only_predictors(_: Any, args: tuple[Tensor, ...]) -> Tensor:
        seen.append(args[0].flatten(0, 1)[predictors])
        return seen[-1][None]

    with model.get_output_embeddings().register_forward_pre_hook(only_predictors):
        logits = model(**inputs, use_cache=False).logits.flatten(0, 1)
    if not seen:  # the model reads that layer's weight without calling it
        return logits[predictors].float(), logits[predictors, :0]
    return logits.float(), seen[-1]
