"""Use Triton's kernels only once they have agreed with the plain code, call by call, on a model's real inputs.

Comparing the logits alone would not do: in bfloat16, harmless rounding grows from layer to layer.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

from torch import Tensor

from common.errors import brief

TOLERANCE = 0.03  # of the norm of a result


def close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual.float() - expected.float()).norm() <= TOLERANCE * expected.float().norm())


class Kernels:
    """A set of kernels that are used all or none."""

    def __init__(self) -> None:
        self.state: Literal["plain", "trial", "triton"] = "plain"
        self._found: dict[str, Callable[..., Any]] = {}

    def call(self, name: str, plain: Callable[..., Any], *inputs: Any) -> Any:
        """`plain(*inputs)`, or the same from the function `name` under common.fast.triton."""
        if self.state == "plain":
            return plain(*inputs)
        if name not in self._found:
            module, function = name.split(".")
            self._found[name] = getattr(import_module(f"common.fast.triton.{module}"), function)
        result = self._found[name](*inputs)  # first, so that it cannot profit from what the plain one stores
        if self.state == "trial":
            expected = plain(*inputs)
            pairs = zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]
            if not all(ours.dtype == theirs.dtype and close(ours, theirs) for ours, theirs in pairs):
                raise RuntimeError(f"{name} differs from the plain code")
        return result

    def try_on(self, work: Callable[[], Any]) -> str | None:
        """Switch the kernels on if they are right throughout `work`. Otherwise, say why not."""
        self.state = "trial"
        try:
            work()
        except Exception as error:  # Triton may be missing, or lack a C compiler, or not know the card
            self.state = "plain"
            return brief(error, 100)
        self.state = "triton"
        return None
