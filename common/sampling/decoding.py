"""Decoding on the fast path: one copy of each prompt's keys and values, and no work for finished rows.

Shapes: P distinct prompts of up to L tokens, G slots a prompt, R rows, T new tokens, H key heads of size D.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import ranks
from common.episodes import Episode, Prompt
from common.kernels.attention import PackedLayout, soft_cap
from common.kernels.cpu import native
from common.models.loader import LogitTransform
from common.models.packing import merge
from common.models.planning import plan
from common.sampling import graphs

# A CUDA graph has fixed shapes, so `static` decoding rounds rows up to a power of two and lengths to this.
LENGTH_BUCKET = 128


class Cache:
    """The keys and values of every layer, and attention over them for one new token a row."""

    def __init__(self, prompt_lengths: Tensor, slots: int, rows: int, new_tokens: int) -> None:
        positions = torch.arange(max(int(prompt_lengths.max()), 2), device=prompt_lengths.device)
        self.prompt_bias = torch.where(positions < prompt_lengths[:, None], 0, -torch.inf)[:, None]  # [P, 1, L]
        self.slots = prompt_lengths.new_empty(len(prompt_lengths), slots)  # [P, G], only for its shape
        self.prompt_lengths, self.rows, self.new_tokens = prompt_lengths, rows, new_tokens
        self.prompts: dict[int, list[Tensor]] = {}  # layer: keys and values [P, H, L, D]
        self.completions: dict[int, list[Tensor]] = {}  # layer: keys and values [R, H, T, D]

    def store_prompts(self, layer: int, which: Tensor, paths: Tensor, k: Tensor, v: Tensor) -> None:
        pair = (k[0].float(), v[0])  # scores in bfloat16 are too coarse for models with large keys
        if layer not in self.prompts:
            count, length = len(self.prompt_bias), self.prompt_bias.shape[-1]
            self.prompts[layer] = [x.new_zeros(count, len(x), length, x.shape[2]) for x in pair]
            self.completions[layer] = [x.new_zeros(self.rows, len(x), self.new_tokens, x.shape[2]) for x in pair]
            for stored in self.prompts[layer] + self.completions[layer]:
                torch._dynamo.mark_static(stored, [1, 3])
        for stored, x in zip(self.prompts[layer], pair, strict=True):
            stored[which, :, : paths.shape[1]] = x[:, paths].transpose(0, 1)

    def declare_sizes(self) -> None:
        """Tell the compiler what all layers share. Reasoning about each tensor's own sizes takes it many minutes."""
        prompts, _, length = self.prompt_bias.shape
        torch._check(self.slots.shape[0] == prompts)
        rows, _, new_tokens, _ = next(iter(self.completions.values()))[0].shape
        for layers, count, tokens in (self.prompts, prompts, length), (self.completions, rows, new_tokens):
            for pair in layers.values():
                for stored in pair:
                    torch._check(stored.shape[0] == count)
                    torch._check(stored.shape[2] == tokens)


class _Prefill(PackedLayout):
    """Ordinary packed attention that also files the prompts' keys and values."""

    def __init__(self, ends: Tensor, cache: Cache, which: Tensor, paths: Tensor, block_sparse: bool) -> None:
        super().__init__(ends, paths.device, block_sparse)
        self.cache, self.which, self.paths = cache, which, paths

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        self.cache.store_prompts(module.layer_idx, self.which, self.paths, k, v)
        return super().attend(module, q, k, v, scale, cap)


class _Step:
    """Attention for one token a row: a softmax over the row's prompt and its own completion together.

    Decoding is bound by the number of operations, so all that does not depend on the layer is done once.
    """

    def __init__(self, cache: Cache, slots: Tensor, cursor: Tensor, window: Tensor) -> None:
        self.cache, self.cursor = cache, cursor
        self.prompt, self.slot = slots // cache.slots.shape[1], slots % cache.slots.shape[1]  # [R]
        self.rows = torch.arange(len(slots), device=slots.device)
        self.bias = torch.cat([cache.prompt_bias[self.prompt], (window <= cursor).log().expand(len(slots), 1, -1)], 2)
        self.tables: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def _table(self, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each row and head's place in a table [P, H, G], the one in each place (any, if it is empty), and the bias."""
        if heads not in self.tables:
            prompts, slots = self.cache.slots.shape
            head = torch.arange(heads, device=self.rows.device)
            places = ((self.prompt[:, None] * heads + head) * slots + self.slot[:, None]).flatten()
            holders = places.new_zeros(prompts * heads * slots)
            holders[places] = torch.arange(places.shape[0], device=places.device)
            self.tables[heads] = places, holders, self.bias.repeat_interleave(heads, dim=0)
        return self.tables[heads]

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        rows, heads, _, size = k.shape
        places, holders, bias = self._table(heads)

        def by_prompt(x: Tensor, matrices: Tensor) -> Tensor:
            """Multiply each row of x by its prompt's matrix, in one product a prompt and head."""
            table = x.index_select(0, holders).view(matrices.shape[0], -1, x.shape[2]).bmm(matrices)
            return table.view(-1, x.shape[1], table.shape[2]).index_select(0, places)

        prompt_keys, prompt_values = (x.flatten(0, 1) for x in self.cache.prompts[module.layer_idx])
        split = prompt_keys.shape[1]
        length = bias.shape[2] - split
        keys, values = self.cache.completions[module.layer_idx]
        keys[self.rows, :, self.cursor] = k.squeeze(2).float()
        values[self.rows, :, self.cursor] = v.squeeze(2)
        keys, values = (x[:rows, :, :length].flatten(0, 1) for x in (keys, values))
        q = q.reshape(rows * heads, -1, size).float() * scale  # [R * H, queries for a key head, D]
        scores = torch.cat([by_prompt(q, prompt_keys.mT), q.bmm(keys.mT)], dim=2)
        early, late = (soft_cap(scores, cap) + bias).softmax(2).to(v.dtype).split([split, length], dim=2)
        return (by_prompt(early, prompt_values) + late.bmm(values)).view(rows, 1, -1, v.shape[3])


class _NativeStep(_Step):
    """The same in one call of decoding.c, for the layers that it can serve."""

    @cached_property
    def prompt_lengths(self) -> Tensor:
        return self.cache.prompt_lengths[self.prompt]

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        rows, heads, _, size = k.shape
        plain = not cap and k.shape == v.shape and q.dtype == k.dtype == v.dtype == torch.float32
        if not (native.library() and plain and size in range(8, 257, 8)):
            return super().attend(module, q, k, v, scale, cap)
        prompts, own = self.cache.prompts[module.layer_idx], self.cache.completions[module.layer_idx]
        out, new = q.new_empty(rows, 1, q.shape[1], size), [x.contiguous() for x in (q, k, v)]
        tensors = out, *new, *prompts, *own, self.prompt, self.prompt_lengths
        shapes = rows, heads, q.shape[1] // heads, size // 8, prompts[0].shape[2], own[0].shape[2]
        assert self.cursor.item() < own[0].shape[2]
        native.call("attend", *tensors, *shapes, self.cursor.item(), scale)
        return out


def decode_step(
    model: Any, transform: LogitTransform, cache: Cache, state: Tensor, cursor: Tensor, window: Tensor
) -> Tensor:
    """Logits [R, V] after one more token. `state` [R, 3] holds each row's token, prompt length and slot."""
    tokens, offsets, slots = state.unbind(1)
    if torch.compiler.is_compiling():
        cache.declare_sizes()
    kind = _Step if torch.compiler.is_compiling() or ranks.platform(state.device) == "cuda" else _NativeStep
    layout = kind(cache, slots, cursor, window)
    positions = (offsets + cursor)[:, None]
    output = model.base_model(input_ids=tokens[:, None], position_ids=positions, use_cache=False, layout=layout)
    return transform(model.get_output_embeddings()(output.last_hidden_state[:, 0]))


@cache
def compiled_step() -> Callable[..., Tensor]:
    from torch.fx.experimental import _config as shapes

    # Otherwise sizes that happen to be equal at first are taken to be equal always, and the step compiles again.
    step = shapes.patch(use_duck_shape=False)(torch.compile(decode_step, dynamic=True))  # type: ignore[attr-defined]
    return torch._dynamo.config.patch(specialize_float=True)(step)  # or it is traced twice, to find them constant


class SharedDecoder:
    """Continues episodes. `live` numbers the ones still going, in the order of the rows of `logits`."""

    def __init__(
        self,
        model: PreTrainedModel,
        episodes: Sequence[Episode],
        new_tokens: int,
        budget: int,
        block_sparse: bool = False,
        static: bool = False,
    ) -> None:
        self.model, self.transform, self.static = model, LogitTransform.of(model), static
        self.live = list(range(len(episodes)))
        self.steps = 0
        device = model.device
        contexts = [tuple(episode.sequence) for episode in episodes]
        counts = Counter(contexts)
        number = {context: i for i, context in enumerate(counts)}
        lengths, slots = [len(context) for context in counts], max(counts.values())
        if static:  # spare room, because the compiler specialises on sizes of 1 and on slices that take all
            lengths, slots = [*lengths, 1], max(slots, 2)
            new_tokens += -new_tokens % LENGTH_BUCKET + 1
        taken: Counter[tuple[int, ...]] = Counter()
        state = []
        for context in contexts:
            state.append([0, len(context), number[context] * slots + taken[context]])
            taken[context] += 1
        state += [[0, 1, len(counts) * slots]] * (self._rounded(len(state)) - len(state) + static)
        self.state = torch.tensor(state, device=device)
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)
        self.window = torch.arange(new_tokens, device=device)
        self.cache = Cache(torch.tensor(lengths, device=device), slots, len(state), new_tokens)
        self.graphs: dict[tuple[int, int], graphs.Step] = {}
        self.logits = self._prefill(list(counts), budget, block_sparse)[[number[context] for context in contexts]]

    def _rounded(self, rows: int) -> int:
        return max(2, 1 << (rows - 1).bit_length()) if self.static else rows

    def _prefill(self, contexts: list[tuple[int, ...]], budget: int, block_sparse: bool) -> Tensor:
        device = self.model.device
        last: dict[int, Tensor] = {}
        for part in plan([Episode(Prompt(c), ids=[0], chosen=[True]) for c in contexts], budget, 1, packed=True):
            tree = merge([list(contexts[i]) for i in part])
            paths = nn.utils.rnn.pad_sequence(tree.paths, batch_first=True).to(device)
            layout = _Prefill(tree.ends, self.cache, torch.tensor(part, device=device), paths, block_sparse)
            ids, positions = tree.ids[None].to(device), tree.positions[None].to(device)
            output = self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False, layout=layout)
            last.update(zip(part, output.last_hidden_state[0, [int(path[-1]) for path in tree.paths]], strict=True))
        hidden = torch.stack([last[i] for i in range(len(contexts))])
        return self.transform(self.model.get_output_embeddings()(hidden))

    def _drop(self, finished: Sequence[bool]) -> None:
        """Move the last live rows into the places of finished ones, so that live rows stay a plain slice."""
        count = finished.count(False)
        holes = [row for row in range(count) if finished[row]]
        movers = [row for row in range(count, len(finished)) if not finished[row]]
        for hole, mover in zip(holes, movers, strict=True):
            self.live[hole] = self.live[mover]
        del self.live[count:]
        if holes:
            to, source = torch.tensor([holes, movers], device=self.state.device)
            # Swapped rather than copied: a finished row may still run, and must not take a live row's slot.
            self.state[to], self.state[source] = self.state[source], self.state[to]
            for pair in self.cache.completions.values():
                for stored in pair:
                    stored[to, :, : self.steps] = stored[source, :, : self.steps]

    def advance(self, tokens: Tensor, finished: Sequence[bool]) -> None:
        """Feed each row its token, drop the finished rows, and compute the next logits."""
        self.state[: len(tokens), 0] = tokens
        self._drop(finished)
        self.cursor.fill_(self.steps)
        self.steps += 1
        rows = self._rounded(len(self.live))
        length = self.steps + (-self.steps % LENGTH_BUCKET if self.static else 0)
        inputs = (self.model, self.transform, self.cache, self.state[:rows], self.cursor, self.window[:length])
        if not self.static:
            self.logits = decode_step(*inputs)[: len(self.live)]
        elif ranks.platform(self.state.device) == "cpu":
            self.logits = compiled_step()(*inputs)[: len(self.live)]
        else:
            if (rows, length) not in self.graphs:
                self.graphs.clear()  # old shapes never return
                self.graphs[rows, length] = graphs.replayable(partial(compiled_step(), *inputs), self.model)
            self.logits = self.graphs[rows, length]()[: len(self.live)]
