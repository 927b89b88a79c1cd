"""A fork of gpo.py that does not divide by a completion's length. docs/gpo.md says what it shows."""

from typing import Any

import torch

import gpo
from common import launch

original = gpo.prepare


def prepare(*inputs: Any) -> gpo.Experience:
    experience = original(*inputs)
    weight = experience.tokens["weight"]
    experience.tokens["weight"] = torch.full_like(weight, 1 / len(weight))
    return experience


if __name__ == "__main__":
    gpo.prepare = prepare
    launch(gpo.main, gpo.Args)
