"""The command's flags. They are read before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

Stage = Literal["speed", "learning", "kernels", "scripts", "more_speed"]


@dataclass
class Args:
    """Check plainrl on this machine's GPUs. Without one, rehearse the same checks on the CPU."""

    results: Path = Path("runs/gpu")  # gets gpu.json and each stage's log
    stages: tuple[Stage, ...] = get_args(Stage)
    only: tuple[str, ...] = ()  # run only the checks whose names hold one of these
    time_limit: float = 3600  # seconds for the whole command
