"""Run a script with one optimisation switched off: `python -m benchmark.without NAME grpo.py --flags`."""

import runpy
import sys
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch

from common.fast import paged
from common.fast.cpu import linear
from common.kernels import logprobs
from common.policy import Policy

_micro_batches, _AdamW = Policy.micro_batches, torch.optim.AdamW


def _whole_logits(hidden: torch.Tensor, weight: torch.Tensor, bias: Any, targets: torch.Tensor, **_: Any) -> Any:
    return logprobs.from_logits(linear._forward(hidden, weight, bias).float(), targets)


SWITCHES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "products": {"common.fast.cpu.linear.ENABLED": False},
    "packed-weights": {"common.fast.cpu.linear.packed_weights": lambda model: nullcontext()},
    "attention-kernel": {"common.fast.paged.attend": paged.reference},
    "packed-attention-kernel": {"common.fast.attention._Native.serves": lambda k, v, cap: False},
    "pointwise-kernels": {"common.models.patches.fuse": lambda model: None},
    "reading-room": {"common.sampling.paths.READING_ROOM": 0},
    "shared-prefixes": {
        f"common.models.{name}": lambda a, b: 0 for name in ("packing.shared_length", "planning._shared_tokens")
    },
    "tiled-logprobs": {"common.kernels.logprobs.from_hidden": _whole_logits},
    "skipping": {
        "common.policy.Policy.micro_batches": lambda self, episodes, which=None: _micro_batches(self, episodes)
    },
    "halved-weights": {"common.models.patches.halve_weights": lambda frozen: None},
    "kept-memory": {"common.fast.cpu.heap.retain": lambda: None},
    "fused-adamw": {"torch.optim.AdamW": lambda weights, fused, **options: _AdamW(weights, **options)},
}

if __name__ == "__main__":
    for target, replacement in SWITCHES[sys.argv[1]].items():
        patch(target, replacement).start()
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
