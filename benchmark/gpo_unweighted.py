"""A fork of gpo.py that does not divide by a completion's length. docs/gpo.md says what it shows."""

from collections.abc import Sequence

import torch

import gpo
from common import Group, Meter, launch
from common.policy import Scorer

original = gpo.prepare


def prepare(reference: Scorer | None, groups: Sequence[Group], meter: Meter) -> gpo.Experience:
    experience = original(reference, groups, meter)
    weight = experience.tokens["weight"]
    experience.tokens["weight"] = torch.full_like(weight, 1 / len(weight))
    return experience


if __name__ == "__main__":
    gpo.prepare = prepare
    launch(gpo.main, gpo.Args)
