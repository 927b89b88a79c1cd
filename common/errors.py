"""Errors that the user can fix. They are shown as one message, without a traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class UserError(Exception):
    """Bad input. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix the message of any UserError with a location, such as a file and line."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}.") from None


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the `{extra}` extra ({error}). Install it with: pip install {extra}"
        ) from None


def brief(value: object, limit: int = 200) -> str:
    """A value, or the first line of an exception, short enough to quote in a message."""
    text = str(value).strip().split("\n")[0] if isinstance(value, BaseException) else repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


class UserCodeError(UserError):
    """The user's own function failed. If it raised, its traceback is the `__cause__`, and is shown as well."""
