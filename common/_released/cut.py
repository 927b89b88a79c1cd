"""Released names of optimisations that are gone. The stock code gives the same results."""

from typing import Any

import torch
from torch import Tensor, nn

from common.fast.attention import PackedLayout
from common.fast.cpu.linear import FastLinear
from common.fast.packing import merge
from common.kernels import trial


def fuse(model: nn.Module) -> None:
    """The model keeps its own norms and gates."""


def halve_weights(frozen: nn.Module) -> None:
    """The weights stay as they are."""


class HalvedLinear(FastLinear):
    stored: nn.Parameter

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.stored.float()


def block_sparse_problem(config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    layout = PackedLayout(merge([[0] * 70 + [reply] * 90 for reply in (1, 2)]).ends, device)
    qkv = torch.randn(3, 1, heads, len(layout.ends), size, device=device, dtype=dtype)
    cap = getattr(config, "attn_logit_softcapping", None)
    return trial.problem(layout._sparse, layout._plain, *qkv, size**-0.5, cap, None, None)
