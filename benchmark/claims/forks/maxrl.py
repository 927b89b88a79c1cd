"""grpo.py with MaxRL's advantage, for rewards of 0 and 1."""

from torch import Tensor

import grpo
from common import launch


def group_advantages(rewards: Tensor, scale: str, eps: float = 1e-4) -> Tensor:
    mean = rewards.nanmean(dim=1, keepdim=True)
    return ((rewards - mean) / (mean + eps)).nan_to_num(0)  # an unscored completion gets no advantage


if __name__ == "__main__":
    grpo.group_advantages = group_advantages
    launch(grpo.main, grpo.Args)
