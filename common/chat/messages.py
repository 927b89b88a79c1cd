"""Normalize the text or message lists that come from data rows and from users' functions."""

import json
import re
from contextlib import suppress
from typing import Any

from common.episodes import Episode, Message
from common.errors import UserError, brief, require

SPEAKERS = dict.fromkeys(("human", "user"), "user") | {"system": "system", "tool": "tool"}
SPEAKERS |= dict.fromkeys(("assistant", "model", "gpt", "chatgpt", "bot", "ai"), "assistant")
PYTHON_TEXT = "the cell {} is Python's text for a list or a dict, and not JSON. Save the data as JSONL"


def normal(name: str) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def from_json(value: Any) -> Any:
    """Parse a CSV cell that contains a JSON list. Any other value is returned unchanged."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def json_object(value: Any, what: str) -> dict[str, Any]:
    """A dict, or the JSON text of one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    require(isinstance(value, dict), f"{what} must be a JSON object, not {brief(value, 80)}")
    return value


def is_shallow(value: Any, depth: int) -> bool:
    """Whether lists and dicts nest at most `depth` deep. Deeper ones overflow the stack when copied or rendered."""
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(is_shallow(item, depth - 1) for item in items if isinstance(item, dict | list))


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def without_nulls(value: Any) -> Any:
    """Drop null fields. Arrow adds them for missing keys, and chat templates test whether a key exists."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def joined(context: list[Message], turns: list[Message]) -> list[Message]:
    """The whole conversation. An assistant prefill in the prompt is merged with its continuation."""
    if context and turns and context[-1]["role"] == turns[0]["role"] == "assistant":
        whole = context[-1] | turns[0] | {"content": text_of(context[-1]) + text_of(turns[0])}
        return [*context[:-1], whole, *turns[1:]]
    return context + turns


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system is None:
        return messages
    return [{"role": "system", "content": system}, *(m for m in messages if m["role"] != "system")]


def conversation_of(episode: Episode) -> list[Message]:
    """The messages that the policy saw and wrote, with the system message that was used."""
    return joined(with_system(as_messages(episode.prompt.content), episode.prompt.system), episode.turns)


def as_content(value: Any) -> str | list[Message]:
    """A cell as text or as a checked list of messages."""
    if isinstance(value, str) and '"role"' in value:
        value = from_json(value)
    if isinstance(value, str) and re.match(r"\[?\{'", value) and re.search("'(role|from)': '", value):
        raise UserError(PYTHON_TEXT.format(brief(value, 60)))
    if value is None or isinstance(value, str | int | float):
        return "" if value is None else str(value)
    value = [value] if isinstance(value, dict) else value
    shape = "expected text, or a list of messages that each have a role and a content"
    require(is_list_of_dicts(value), f"{shape}, not {brief(value, 80)}")
    messages = []
    for message in value:
        content, calls = message.get("content"), message.get("tool_calls")
        if calls and not is_list_of_dicts(calls):
            raise UserError(f"tool_calls must be a list of objects, not {brief(calls, 80)}")
        has_content = isinstance(content, str) or is_list_of_dicts(content) or calls
        if not (has_content and isinstance(message.get("role"), str)):
            raise UserError(f"{shape}, not {brief(message, 80)}")
        fields = {key: item for key, item in message.items() if item is not None}  # a call's arguments keep their nulls
        role = SPEAKERS.get(message["role"].casefold(), message["role"])
        messages.append(fields | {"role": role, "content": without_nulls(content) or ""})
    return messages


def as_messages(content: str | list[Message], role: str = "user") -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
