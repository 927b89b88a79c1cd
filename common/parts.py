"""The only way from the core into common/extras. Each part is imported when a flag or a file asks for it."""

import importlib
from types import ModuleType

from common.errors import UserError

BUILT_IN_TASKS = ("arithmetic", "sentiment")  # the names in extras/answers/tasks.py


def _load(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(f"common.extras.{name}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("common.extras"):
            raise
        raise UserError(f"This run needs common/extras/{name}, which is missing, for {purpose}") from None


def agents() -> ModuleType:
    return _load("agents", "tool calls or an environment")


def answers() -> ModuleType:
    return _load("answers", "a built-in reward or task, or to find the gold answer in a cell")


def formats() -> ModuleType:
    return _load("formats", "data that is not JSONL, or has Alpaca's or ShareGPT's rows, transcripts or choices")


def offline() -> ModuleType:
    return _load("offline", "scored completions or demonstrations")
