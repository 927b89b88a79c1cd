"""Text or messages, as rows and users' functions give them."""

import json
from typing import Any

from common.episodes import Message
from common.errors import UserError, brief, require


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def from_json(value: Any) -> Any:
    """The list that a table's cell holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_content(value: Any) -> str | list[Message]:
    """A cell as text or as a checked list of messages."""
    if isinstance(value, str) and '"role"' in value:
        value = from_json(value)
    if value is None or isinstance(value, str | int | float):
        return "" if value is None else str(value)
    shape = "expected text, or a list of messages that each have a role and a content"
    require(isinstance(value, list), f"{shape}, not {brief(value, 80)}")
    messages = []
    for message in value:
        content = message.get("content") if isinstance(message, dict) else None
        parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
        valid = isinstance(content, str) or parts or (isinstance(message, dict) and message.get("tool_calls"))
        if not valid or not isinstance(message.get("role"), str):
            raise UserError(f"{shape}, not {brief(message, 80)}")
        # Arrow gives every message all the keys that any has, and templates test for keys.
        if parts:
            content = [{key: v for key, v in part.items() if v is not None} for part in message["content"]]
        messages.append({key: v for key, v in message.items() if v is not None} | {"content": content or ""})
    return messages


def as_messages(content: str | list[Message], role: str = "user") -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content
