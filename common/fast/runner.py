"""Run the model for the scheduler: prefill new prefixes, catch rows up, and decode one token for each live row."""

import math
from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from common.episodes import Episode, Prompt
from common.fast import paged
from common.fast.cache import Decode, KVCache, Prefill
from common.fast.graphs import Graphs, upload
from common.fast.packing import merge, queue
from common.fast.paged import Token, pages_for
from common.fast.patches import trunk
from common.fast.scheduler import Prefix, Row, Scheduler
from common.kernels.trial import Trial
from common.models.batches import plan
from common.models.loader import LogitTransform

# Growing copies the cache and ends its graphs, so it grows by this factor, or by this many tokens a live row.
GROWTH, ROOM = 1.5, 256


def token_at(row: Row, place: int) -> Token:
    prefix = row.prefix
    return row.tokens[place], prefix.length + place, prefix.gap, row.pages


def forward(model: PreTrainedModel, cache: KVCache, kernels: Trial, count: int, table: Tensor) -> Tensor:
    """Hidden states [count, hidden] of the table's tokens. This is what a CUDA graph captures."""
    ids, positions, *_ = paged.columns(table, count)
    layout = Decode(cache, table, kernels)
    output = trunk(model)(input_ids=ids[:, None], position_ids=positions[:, None], use_cache=False, layout=layout)
    return output.last_hidden_state[:, 0]


class Runner:
    """A runner is valid only while the model's weights keep their values and their addresses."""

    def __init__(
        self,
        model: PreTrainedModel,
        budget: int,
        block_sparse: bool = False,
        capacity: float = math.inf,
        kernels: Trial | None = None,
        graphs: Trial | None = None,
    ) -> None:
        """No forward pass has more than `budget` tokens, except for a longer prefix or the live rows.

        `capacity` is in pages. Triton's kernels and CUDA graphs are used as long as their trials are passing.
        """
        self.model, self.budget, self.block_sparse = model, budget, block_sparse
        self.kernels, self.transform = kernels or Trial(passing=False), LogitTransform.of(model)
        self.scheduler, self.cache = Scheduler(capacity), KVCache()
        self.graphs = Graphs(graphs or Trial(passing=False), model.device)
        self.prefix_states: WeakKeyDictionary[Prefix, Tensor] = WeakKeyDictionary()  # [hidden] at each one's end

    def step(self, new_tokens: int) -> tuple[list[Row], Tensor]:
        """The live rows, and the logits [live, V] of their next tokens. A turn has at most `new_tokens`."""
        work = self.scheduler.schedule()
        self._grow_cache(new_tokens)
        if work.prefixes:
            self._prefill(work.prefixes)
        for start in range(0, len(work.backlog), self.budget):
            self._eager([token_at(row, place) for row, place in work.backlog[start : start + self.budget]])

        going = [row for row in self.scheduler.live if row.tokens]
        fresh = [row for row in self.scheduler.live if not row.tokens]
        states = [self._decode(going)] if going else []
        if fresh:
            states.append(torch.stack([self.prefix_states[row.prefix] for row in fresh]))
        hidden = torch.cat(states) if len(states) > 1 else states[0]
        return going + fresh, self.transform(self.model.get_output_embeddings()(hidden))

    def _grow_cache(self, new_tokens: int) -> None:
        scheduler = self.scheduler
        if scheduler.issued > self.cache.pages:
            ahead = scheduler.issued + len(scheduler.live) * pages_for(min(new_tokens, ROOM))
            self.graphs = Graphs(self.graphs.trial, self.model.device)
            self.cache.grow(int(min(max(ahead, GROWTH * self.cache.pages), scheduler.capacity)))

    def _prefill(self, prefixes: Sequence[Prefix]) -> None:
        """What prefixes of one pass share, such as a system message, is computed once."""
        device = self.model.device
        stand_ins = [Episode(Prompt(prefix.ids), ids=[0], chosen=[True]) for prefix in prefixes]
        for part in plan(stand_ins, self.budget, 1, queue):
            members = [prefixes[i] for i in part]
            tree = merge([list(prefix.ids) for prefix in members])
            layout = Prefill(self.cache, members, tree.paths, tree.ends, device, self.block_sparse)
            ids, positions = tree.ids[None].to(device), tree.positions[None].to(device)
            output = trunk(self.model)(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)
            ends = [int(path[-1]) for path in tree.paths]
            self.prefix_states.update(zip(members, output.last_hidden_state[0, ends], strict=True))

    def _eager(self, tokens: list[Token]) -> Tensor:
        table = upload(paged.page_table(tokens), self.model.device)
        return forward(self.model, self.cache, self.kernels, len(tokens), table)

    def _decode(self, rows: list[Row]) -> Tensor:
        # `token_at` for each last place, without the calls: a GPU waits for this line.
        tokens = [(x.tokens[-1], x.prefix.length + len(x.tokens) - 1, x.prefix.gap, x.pages) for x in rows]
        if not (self.kernels.passing and self.graphs.trial.passing):  # plain attention's shapes change
            return self._eager(tokens)
        count = self.graphs.rows_for(len(tokens))
        table = paged.page_table(tokens + [paged.PADDING] * (count - len(tokens)))
        step = partial(forward, self.model, self.cache, self.kernels, count)
        return self.graphs.run(count, step, table)[: len(tokens)]
