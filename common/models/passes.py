"""A forward pass over episodes, in its two forms: one packed row, or one padded row an episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from common import ranks
from common.episodes import Episode, Prompt
from common.errors import require
from common.fast.attention import PackedLayout
from common.kernels import logprobs
from common.models import padded
from common.models.loader import LogitTransform
from common.models.packing import Batch, pack, pad
from common.models.patches import trunk
from common.models.planning import plan

Prediction = tuple[Tensor, Tensor, Tensor]  # log-probabilities [n], entropies [n], hidden states [n, hidden]


class Pass(ABC):
    packed: bool

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype

    @abstractmethod
    def inputs(self, episodes: Sequence[Episode]) -> tuple[dict[str, Any], Tensor]:
        """The model's keyword arguments, and the output positions that predict the chosen tokens."""

    @abstractmethod
    def hidden_states(self, batch: Batch) -> Tensor:
        """[n, hidden] at those positions."""

    def predict(self, batch: Batch, temperature: float, hidden_states: Callable[[Batch], Tensor]) -> Prediction:
        """No tensor holds all the logits. `hidden_states` is the policy's own, which a fork may have changed."""
        hidden = hidden_states(batch)
        head = self.model.get_output_embeddings()
        transform = LogitTransform.of(self.model)
        options: dict[str, Any] = {"temperature": temperature, "scale": transform.scale, "cap": transform.cap}
        logp, entropy = logprobs.from_hidden(hidden.to(self.dtype), head.weight, head.bias, batch.targets, **options)
        return logp, entropy, hidden

    def micro_batches(self, episodes: Sequence[Episode], which: Iterable[int], budget: int) -> list[Batch]:
        numbers = list(which)
        encoder = self.model.config.is_encoder_decoder
        parts = plan([episodes[i] for i in numbers], budget, ranks.world_size(), self.packed, encoder)
        starts = [0, *accumulate(episode.length for episode in episodes)]
        # A rank with nothing to do must still take part in the pass.
        filler = Episode(Prompt([0, 0]), ids=[0], chosen=[False])
        batches = []
        for part in parts[ranks.rank() :: ranks.world_size()]:
            members = [numbers[j] for j in part]
            index = [place for i in members for place in range(starts[i], starts[i + 1])]
            batches.append(self._batch([episodes[i] for i in members] or [filler], index))
        return batches

    def _batch(self, episodes: list[Episode], index: list[int]) -> Batch:
        device = ranks.device()
        inputs, predictors = self.inputs(episodes)
        targets = [token for episode in episodes for token in episode.chosen_ids]
        sampler_logps = [logp for episode in episodes for logp in episode.sampler_logps]
        return Batch(
            episodes=episodes,
            inputs={name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()},
            predictors=predictors.to(device),
            targets=torch.tensor(targets, dtype=torch.long, device=device),
            sampler_logps=torch.tensor(sampler_logps, device=device),
            index=torch.tensor(index, dtype=torch.long, device=device),
        )


class PackedPass(Pass):
    """Whatever sequences share is computed once."""

    packed = True

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, block_sparse: bool) -> None:
        super().__init__(model, dtype)
        self.block_sparse = block_sparse

    def inputs(self, episodes: Sequence[Episode]) -> tuple[dict[str, Any], Tensor]:
        require(not any(e.prompt.images for e in episodes), "The data had no images at first. Pass --no-fast-path.")
        tree, predictors = pack(episodes)
        layout = PackedLayout(tree.ends, ranks.device(), self.block_sparse)
        return {"input_ids": tree.ids[None], "position_ids": tree.positions[None], "layout": layout}, predictors

    def hidden_states(self, batch: Batch) -> Tensor:
        output = trunk(self.model)(**batch.inputs, use_cache=False)
        return output.last_hidden_state[0, batch.predictors]


class PaddedPass(Pass):
    """The model's own forward pass, which serves every kind of model, up to its output layer."""

    packed = False

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, tokenizer: padded.ImageReader) -> None:
        super().__init__(model, dtype)
        self.tokenizer = tokenizer

    def inputs(self, episodes: Sequence[Episode]) -> tuple[dict[str, Any], Tensor]:
        return pad(episodes, padded.decoder_start(self.model))

    def _with_images(self, batch: Batch) -> dict[str, Tensor]:
        images = padded.image_inputs(self.model, self.tokenizer, batch.episodes, batch.inputs["input_ids"])
        return batch.inputs | {name: x.to(ranks.device()) for name, x in images.items()}

    def hidden_states(self, batch: Batch) -> Tensor:
        return padded.hidden_states(self.model, self._with_images(batch), batch.predictors)


class WholeLogitsPass(PaddedPass):
    """For an output layer that is not a plain one, or whose logits the model changes in a way of its own."""

    def hidden_states(self, batch: Batch) -> Tensor:
        return padded.logits_and_hidden(self.model, self._with_images(batch), batch.predictors)[1]

    def predict(self, batch: Batch, temperature: float, hidden_states: Callable[[Batch], Tensor]) -> Prediction:
        logits, hidden = padded.logits_and_hidden(self.model, self._with_images(batch), batch.predictors)
        logp, entropy = logprobs.from_logits(logits / temperature, batch.targets)
        return logp, entropy, hidden
