"""The best reward at each KL, for a reward of 0 or 1. It follows from the starting model's success rate on each prompt.

Among policies that succeed with probability q, the closest to the start only rescales its successes and its failures.
The KL of that policy is the KL between two coins, q and p. Shapes: [prompts] throughout.
"""

import numpy as np
from scipy.special import rel_entr


def point(q: np.ndarray, p: np.ndarray) -> tuple[float, float]:
    """The mean reward and KL of the closest policy with these success rates."""
    return q.mean(), (rel_entr(q, p) + rel_entr(1 - q, 1 - p)).mean()


def optimum(p: np.ndarray, beta: float) -> tuple[float, float]:
    """The reward and KL of the policy that maximizes reward - beta * KL."""
    return point(p / (p + (1 - p) * np.exp(-1 / beta)), p)


def best_of(p: np.ndarray, n: int) -> tuple[float, float]:
    """The reward and KL of sampling n completions, and returning the first success, or else the last."""
    return point(1 - (1 - p) ** n, p)


def objective_error(p: np.ndarray, samples: int, beta: float) -> tuple[float, float]:
    """The standard error and the bias of the optimum's objective, if each p is estimated from so many samples.

    The objective is the mean of beta * log Z, with Z = p * exp(1 / beta) + 1 - p. This is the delta method.
    """
    slope = 1 / (p + 1 / np.expm1(1 / beta))  # of log Z
    variance = slope**2 * p * (1 - p) / samples
    return beta * np.sqrt(variance.sum()) / len(p), -beta * variance.mean() / 2
