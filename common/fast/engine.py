"""The fast path's sampler: continuous batching over a paged KV cache, on any device.

scheduler.py   which rows run, and which pages they hold
cache.py       the pages
runner.py      the model's passes
graphs.py      on CUDA, their replay
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from common import interrupts, ranks
from common.console import say
from common.episodes import Episode, Prompt
from common.errors import require
from common.fast.graphs import upload
from common.fast.paged import PAGE
from common.fast.runner import Runner
from common.fast.scheduler import Prefix, Row
from common.kernels.trial import Kernels
from common.models import lora, patches
from common.sampling.draws import random_stream
from common.sampling.sampler import Decoder, Sampler, Step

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


class Lockstep:
    """A `Decoder`: all episodes run at once, and the caller hands in their tokens."""

    def __init__(self, runner: Runner, episodes: Sequence[Episode], new_tokens: int) -> None:
        self.runner, self.new_tokens = runner, new_tokens
        self.live = list(range(len(episodes)))
        self.steps = 0
        runner.scheduler.submit(new_rows(episodes), len(episodes))
        self.rows, self.logits = runner.step(new_tokens)

    def advance(self, tokens: Tensor, finished: Sequence[bool]) -> None:
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.tokens.append(token)
        self.runner.scheduler.finish([row for row, done in zip(self.rows, finished, strict=True) if done])
        self.steps += 1
        self.live = [i for i, done in zip(self.live, finished, strict=True) if not done]
        self.rows, self.logits = self.runner.step(self.new_tokens) if self.live else ([], self.logits[:0])


@dataclass(slots=True)
class _Turn:
    episode: Episode
    stream: np.random.Generator
    known: int  # how many of the episode's ids its row has
    limit: int  # how many it may have at the end of this turn


class Engine(Sampler):
    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        *,
        budget: int,
        block_sparse: bool,
        cache_elements: int,
        longest: int,
        many_turns: bool,
    ) -> None:
        """A token has `cache_elements` in the cache. With `many_turns`, episodes keep their pages between turns."""
        super().__init__(model, dtype, self._lockstep, pack=True)
        patches.pin_experts(self.model)
        self.budget, self.block_sparse, self.longest, self.many_turns = budget, block_sparse, longest, many_turns
        self.page_bytes = PAGE * cache_elements * dtype.itemsize
        self.kernels = Kernels()
        self._on_cuda = self._untried = ranks.platform() == "cuda"
        self._said_unmerged = False
        self._kept: tuple[Runner, dict[int, Row]] | None = None  # from the last turn, with rows by `id(episode)`
        patches.fuse_for_sampling(self.model, self.kernels)

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        with super().current_weights(), lora.merged(self.model) if self._should_merge() else nullcontext():
            try:
                if self._untried:
                    self._try_kernels()
                yield
            finally:
                self._kept = None
        if ranks.device().type == "cuda":  # or training's tensors would be cut from the cache's large blocks
            torch.cuda.empty_cache()

    def _should_merge(self) -> bool:
        """On CUDA an adapter would add half as many launches again. Merging it takes a copy of the weights under it."""
        size = lora.mergeable_bytes(self.model) if self._on_cuda else 0
        fits = size > 0 and 2 * size <= free_memory()
        if size and not fits and not self._said_unmerged:
            self._said_unmerged = True
            say("Sampling is slower, because there is no room for a copy of the weights with the adapter merged in.")
        return fits

    def _try_kernels(self) -> None:
        def two_rows() -> None:
            vocabulary = self.model.get_input_embeddings().weight.shape[0]
            lengths = 1, max(1, min(100, self.longest - 1))
            episodes = [Episode(Prompt([i % vocabulary for i in range(length)])) for length in lengths]
            self.decoder(episodes, 1).advance(torch.tensor([1, 2]), [False, False])

        self._untried = False
        if problem := self.kernels.try_on(two_rows):
            say(f"Sampling uses plain torch and no CUDA graph, because the Triton kernels failed: {problem}")

    def _lockstep(self, twin: PreTrainedModel, episodes: Sequence[Episode], new_tokens: int) -> Decoder:
        return Lockstep(Runner(twin, self.budget, self.block_sparse, self.kernels), episodes, new_tokens)

    def _capacity(self, rows: int) -> int:
        """The most pages that fit beside the logits and a prefill."""
        free = free_memory()
        logits = LOGIT_COPIES * rows * self.model.get_output_embeddings().out_features * 4
        return int(max(0.9 * free - logits, 0.25 * free) // self.page_bytes)

    def decode(self, episodes: Sequence[Episode], new_tokens: int, max_rows: int) -> Iterator[Step]:
        # Taken until the turn is complete, so that a loop that is left early, or nested, disturbs no other.
        kept, self._kept = self._kept, None
        if kept is None:
            capacity = self._capacity(min(max_rows, len(episodes)))
            kept = Runner(self.model, self.budget, self.block_sparse, self.kernels, capacity), {}
        runner, old_rows = kept
        turns = {}
        for episode, new_row in zip(episodes, new_rows(episodes), strict=True):
            row = _continued(old_rows.get(id(episode)), episode) or new_row
            turns[row] = _Turn(episode, random_stream(episode), len(episode.ids), len(episode.ids) + new_tokens)
        kept_rows = {id(turn.episode): row for row, turn in turns.items() if self.many_turns}

        runner.scheduler.submit(list(turns), max_rows)
        while runner.scheduler.busy:
            interrupts.check()
            rows, logits = runner.step(new_tokens)
            live = [turns[row] for row in rows]
            uniforms = torch.from_numpy(np.array([turn.stream.random(2) for turn in live]))
            yield [turn.episode for turn in live], logits, upload(uniforms, ranks.device())
            ended = []
            for row, turn in zip(rows, live, strict=True):
                ids = turn.episode.ids
                require(len(ids) > turn.known or turn.episode.finished, "The token loop gave an episode no token.")
                row.tokens += ids[turn.known :]
                turn.known = len(ids)
                if turn.episode.finished or len(ids) >= turn.limit:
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
