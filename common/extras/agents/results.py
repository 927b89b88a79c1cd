"""Run one tool call, and keep its result."""

import copy
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Self

from common.episodes import Message
from common.interrupts import Interrupted


class ListText(str):
    """A tool's result that is a list. The model and the logs read this text, and the user's rewards get the list."""

    items: list[Any]

    def __new__(cls, text: str, items: list[Any]) -> Self:
        made = super().__new__(cls, text)
        made.items = list(items)
        return made

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # other ranks and checkpoints get the text alone, since an item may be any object


def with_lists(messages: list[Message]) -> list[Message]:
    return [m | {"content": [*m["content"].items]} if isinstance(m.get("content"), ListText) else m for m in messages]


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Interrupted, KeyboardInterrupt):
        raise
    except BaseException as error:
        return error


def attempt(tools: dict[str, Callable[..., Any]], name: str, arguments: dict[str, Any]) -> Any:
    """The tool's result, or its exception. Even `exit()` is only a failed call: the model may have asked for it."""
    if name not in tools:
        return LookupError(f"Tool {name} not found.")
    try:
        result = tools[name](**copy.deepcopy(arguments))
    except (Interrupted, KeyboardInterrupt):
        raise
    except BaseException as error:
        return error
    return _awaited(result) if inspect.isawaitable(result) else result
