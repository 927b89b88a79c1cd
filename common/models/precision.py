"""Take the compute type to the layers that autocast does not reach."""

from functools import cache, partial

import torch
import transformers.integrations.moe  # noqa: F401 (it defines the second operator below)
from torch import Tensor, nn

from common import ranks
from common.kernels.cpu import linear

# The products of a mixture of experts. They run in the type of their weights, whatever autocast says.
GROUPED_PRODUCTS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")


@cache
def _autocast_grouped_products(device_type: str) -> None:
    for name in GROUPED_PRODUCTS:
        torch.library.register_autocast(name, device_type, torch.bfloat16)


def _cast_input(dtype: torch.dtype, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].to(dtype)


def extend_autocast(model: nn.Module, dtype: torch.dtype) -> None:
    if dtype == torch.float32:
        return
    _autocast_grouped_products(ranks.device().type)
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":  # it answers in the type of its input, which a norm left float32
            module.register_forward_pre_hook(partial(_cast_input, dtype))


def shrink_frozen(layers: nn.Module, dtype: torch.dtype) -> None:
    """Store frozen matrices in the compute type, to which every pass would round them anyway."""
    for module in layers.modules():
        plain = type(module) in (nn.Linear, linear.FastLinear)
        for weight in module.parameters(recurse=False):
            experts = weight.ndim == 3 and hasattr(module, "num_experts")
            if (plain or experts) and not weight.requires_grad:
                weight.data = weight.data.to(dtype)
