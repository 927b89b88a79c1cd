"""The one door into common/fast. That folder is imported only on the fast path, and may be deleted."""

from importlib import import_module
from pathlib import Path
from typing import Any

PRESENT = Path(__file__).with_name("fast").joinpath("path.py").exists()


def load(module: str) -> Any:
    return import_module(f"common.fast.{module}")
