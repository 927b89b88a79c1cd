"""An offline run samples nothing. Wherever its metrics are shown, their names say that they describe the data."""

from typing import Any

OF_COMPLETIONS = {"reward", "length", "truncated", "advantage", "constant_groups"}


def is_offline(config: dict[str, Any]) -> bool:
    return config.get("loss_type") in ("probability", "log_probability", "sft")


def shown_name(metric: str) -> str:
    """An evaluation describes the held-out completion that the policy ranks first, and a step describes its data."""
    parts = metric.split("/")
    if not OF_COMPLETIONS & {*parts[-2:]}:
        return metric
    return "/".join(["eval", "ranked_first", *parts[1:]] if parts[0] == "eval" else ["data", *parts])
