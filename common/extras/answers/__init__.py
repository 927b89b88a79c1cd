"""The built-in rewards and tasks, and how an answer is checked. The core uses these names."""

from common.extras.answers.golds import check_golds
from common.extras.answers.matching import gold_within
from common.extras.answers.rewards import load_reward
from common.extras.answers.tasks import TASKS

__all__ = ["TASKS", "check_golds", "gold_within", "load_reward"]
