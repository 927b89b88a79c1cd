"""The KV cache, and the two kinds of attention that fill it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.fast import paged
from common.fast.attention import PackedLayout
from common.fast.paged import PAGE
from common.fast.patches import call_triton
from common.fast.scheduler import Prefix
from common.kernels.trial import Trial


class KVCache:
    """Pages of keys and values, in the compute type. A layer's shape is learned from the first pass."""

    def __init__(self) -> None:
        self.pages = 0  # beside the scratch page
        self.layers: dict[int, list[Tensor]] = {}  # keys and values [1 + pages, H, PAGE, D]

    @property
    def elements_per_token(self) -> int:
        return sum(stored[0, :, 0].numel() for pair in self.layers.values() for stored in pair)

    def grow(self, pages: int) -> None:
        """This moves the cache, one tensor at a time."""
        for pair in self.layers.values():
            for i in range(2):
                pair[i] = F.pad(pair[i], (0, 0, 0, 0, 0, 0, 0, pages - self.pages))
        self.pages = pages

    def layer(self, index: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """That layer's pages, for keys and values [tokens, H, D]."""
        if index not in self.layers:
            self.layers[index] = [v.new_zeros(1 + self.pages, x.shape[1], PAGE, x.shape[2]) for x in (k, v)]
        return self.layers[index]


class Prefill(PackedLayout):
    """Packed attention, as in training, that also stores each prefix's keys and values from its path in the row."""

    def __init__(
        self,
        cache: KVCache,
        prefixes: Sequence[Prefix],
        paths: Sequence[Tensor],
        ends: Tensor,
        device: torch.device,
        block_sparse: bool = False,
    ) -> None:
        super().__init__(ends, device, block_sparse)
        pages = [torch.tensor(prefix.pages).repeat_interleave(PAGE)[prefix.gap :] for prefix in prefixes]
        offsets = [torch.arange(-len(prefix.ids), 0) % PAGE for prefix in prefixes]
        self.cache = cache
        self.sources, self.pages, self.offsets = torch.stack([torch.cat([*x]) for x in (paths, pages, offsets)]).to(
            device
        )

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        new = [x[0].transpose(0, 1).to(v.dtype) for x in (k, v)]  # [tokens, H, D]
        for stored, x in zip(self.cache.layer(layer, *new), new, strict=True):
            stored[self.pages, :, self.offsets] = x[self.sources]

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *scoring: Any, **more: Any) -> Tensor:
        self.store(module.layer_idx, k, v)
        return super().attend(module, q, k, v, *scoring, **more)


@dataclass
class Decode:
    """Attention for rows of one token, each over the pages that the table lists for it."""

    cache: KVCache
    table: Tensor
    trial: Trial

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, **more: Any
    ) -> Tensor:
        q, k, v = (x.squeeze(2).to(v.dtype) for x in (q, k, v))  # [R, heads, D]
        keys, values = self.cache.layer(module.layer_idx, k, v)
        inputs = q, k, v, keys, values, self.table, scale, cap, more.get("window"), more.get("sinks")
        return call_triton(self.trial, "paged.attend", paged.attend, *inputs)[:, None]
