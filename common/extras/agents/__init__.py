"""Tools, environments and episodes of several turns. `Task` uses these two names."""

from common.extras.agents.environment import Environment, environment_class

__all__ = ["Environment", "environment_class"]
