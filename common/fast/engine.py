"""The fast path's sampler: continuous batching over a paged KV cache, on any device.

scheduler.py   which rows run, and which pages they hold
cache.py       the pages
runner.py      the model's forward passes
graphs.py      on CUDA, their replay

A layer with a sliding window keeps all its pages. The Triton and C kernels read only the window, and the torch fallback
masks the rest. Heads over 128 wide spill registers in float32. --top-p waits for the host once or twice a token.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode
from common.errors import require
from common.fast import patches
from common.fast.graphs import upload
from common.fast.paged import PAGE
from common.fast.runner import Runner
from common.fast.scheduler import Prefix, Row
from common.kernels.trial import Trial
from common.models.loader import decoder_layers
from common.models.patches import is_changed
from common.models.settings import Settings
from common.sampling.draws import random_stream
from common.sampling.sampler import Sampler, Step

LOGIT_COPIES = 8  # float32 tensors [rows, V] that a token loop may hold at once, its previous step's included


def free_memory() -> int:
    """Bytes that sampling may use. A CPU's memory is shared with other ranks and programs, so it gives a quarter."""
    if ranks.device().type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def new_rows(episodes: Sequence[Episode]) -> list[Row]:
    """Episodes that are the same so far share their prefix."""
    contexts = [tuple(episode.sequence) for episode in episodes]
    prefixes = {context: Prefix(context) for context in contexts}
    return [Row(prefixes[context]) for context in contexts]


def _uniform_pairs(stream: np.random.Generator) -> Iterator[bytes]:
    """Each token's two float64 numbers. They are drawn in blocks, and as bytes they are quick to join."""
    while True:
        yield from stream.random((64, 2)).view("V16")[:, 0].tolist()


@dataclass(slots=True)
class _Turn:
    episode: Episode
    uniforms: Iterator[bytes]
    known: int  # how many of the episode's ids its row has
    limit: int  # how many it may have at the end of this turn


class Engine(Sampler):
    def __init__(self, model: PreTrainedModel, tokenizer: Tokenizer, settings: Settings, cache_elements: int) -> None:
        """A token has `cache_elements` in the KV cache."""
        super().__init__(model, tokenizer, settings)
        self.on_cuda, self.many_turns = ranks.platform() == "cuda", settings.many_turns
        self.cache_bytes = cache_elements * self.dtype.itemsize
        self.kernels = Trial("Sampling uses plain torch and no CUDA graph", self.on_cuda)
        self.graphs = Trial("Sampling uses no CUDA graph", self.on_cuda)
        self._kept: tuple[Runner, dict[int, Row]] | None = None  # from the last turn, with rows by `id(episode)`

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        with super().current_weights():
            try:
                yield
            finally:
                self._kept = None
        if ranks.device().type == "cuda":  # otherwise training's tensors would be allocated in the cache's large blocks
            torch.cuda.empty_cache()

    def _prepare_copy(self) -> None:
        if is_changed(self.model):
            self._say_once("Warning: the fast sampler skips hooks on the whole model. Pass --no-fast-path.")
        if self.model.config._experts_implementation == "auto":
            # Otherwise, during a capture before Hopper, transformers copies the experts for each token.
            self.model.set_experts_implementation("grouped_mm")
        # The speed-ups below would skip a fork's hooks: a graph replays no Python, and the others bypass modules.
        if any(map(is_changed, patches.trunk(self.model).modules())):
            if self.graphs.passing:
                self.graphs.fail("the model has hooks, which a graph would not run")
            return
        if self.on_cuda:
            patches.fuse_for_sampling(self.model, self.kernels)
        self._merge_adapter()

    def _merge_adapter(self) -> None:
        """An adapter would add 50% more operations for each token, so it is merged into copies of the base weights."""
        # Outside the layers a weight may be tied, and a 4-bit one cannot change.
        adapted: list[Any] = [layer for layer in decoder_layers(self.model).modules() if hasattr(layer, "lora_A")]
        adapted = [x for x in adapted if type(x).__name__ == "Linear" and not (x.lora_variant or x.disable_adapters)]
        if adapted and 2 * sum(layer.base_layer.weight.nbytes for layer in adapted) > free_memory():
            self._say_once(
                "Sampling is slower, because there is no room for a copy of the weights with LoRA merged in."
            )
            return
        for layer in adapted:
            for weight in layer.base_layer.parameters():
                weight.data = weight.data.clone()
            layer.merge()

    def _runner(self, rows: int) -> Runner:
        return Runner(self.model, self.settings.budget, self.on_cuda, self._capacity(rows), self.kernels, self.graphs)

    def _capacity(self, rows: int) -> int:
        """The most pages that fit beside the logits and a prefill."""
        free = free_memory()
        logits = LOGIT_COPIES * rows * self.source.config.get_text_config().vocab_size * 4
        return int(max(0.9 * free - logits, 0.25 * free) // (PAGE * self.cache_bytes))

    def _steps(self, episodes: Sequence[Episode], new_tokens: int, max_rows: int) -> Iterator[Step]:
        # Take the kept rows until the turn is complete, so that a nested or abandoned loop disturbs no other loop.
        kept, self._kept = self._kept, None
        runner, old_rows = kept or (self._runner(min(max_rows, len(episodes))), {})
        turns = {}
        for episode, new_row in zip(episodes, new_rows(episodes), strict=True):
            row = _continued(old_rows.get(id(episode)), episode) or new_row
            known = len(episode.ids)
            turns[row] = _Turn(episode, _uniform_pairs(random_stream(episode)), known, known + new_tokens)
        kept_rows = {id(turn.episode): row for row, turn in turns.items() if self.many_turns}

        runner.scheduler.submit(list(turns), max_rows)
        while runner.scheduler.busy:
            rows, logits = runner.step(new_tokens)
            live = [turns[row] for row in rows]
            pairs = bytearray().join([next(turn.uniforms) for turn in live])
            uniforms = torch.frombuffer(pairs, dtype=torch.float64).view(-1, 2)
            yield [turn.episode for turn in live], logits, upload(uniforms, ranks.device())
            ended = []
            for row, turn in zip(rows, live, strict=True):
                episode, count = turn.episode, len(turn.episode.ids)
                if count == turn.known + 1:  # as usual
                    row.tokens.append(episode.ids[-1])
                else:
                    require(count > turn.known or episode.finished, "The token loop gave an episode no token.")
                    row.tokens += episode.ids[turn.known :]
                turn.known = count
                if episode.finished or count >= turn.limit:
                    ended.append(row)
                    del turns[row]
            runner.scheduler.finish(ended, keep=self.many_turns)
        self._kept = runner, kept_rows


def _continued(row: Row | None, episode: Episode) -> Row | None:
    """The row with the episode's newer tokens, if it still holds pages and the episode's past is unchanged."""
    if row is None or not row.pages:
        return None
    sequence, past = episode.sequence, [*row.prefix.ids, *row.tokens]
    if sequence[: len(past)] != past:
        return None
    row.tokens += sequence[len(past) :]
    return row
