"""Find a row's images, and their places in its messages."""

import mimetypes
import os
import re
from pathlib import Path
from typing import Any

from common.chat.messages import from_json, text_of
from common.data.columns import cell
from common.data.readers import Row
from common.episodes import Message
from common.errors import UserError, brief, require


def _image(value: Any, folder: Path) -> str | bytes:
    while isinstance(value, dict):
        value = next((value[key] for key in ("bytes", "path", "image", "url") if value.get(key)), None)
    if not isinstance(value, str | bytes):
        raise UserError(f"an image must be a path or the datasets image type, not {brief(value, 80)}")
    return value if isinstance(value, bytes) else str(folder / value)


def _is_image(value: Any, folder: Path) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bytes | dict)
    return (mimetypes.guess_type(value)[0] or "").startswith("image/") or os.path.isfile(folder / value)


def _with_image_parts(message: Message) -> Message:
    """Each `<image>` in the text becomes an image part."""
    if "<image>" not in (text := text_of(message)):
        return message
    pieces = filter(None, re.split("(<image>)", text))
    return message | {"content": [{"type": "image"} if x == "<image>" else {"type": "text", "text": x} for x in pieces]}


def with_images(
    row: Row, messages: list[Message], folder: Path, reads_images: bool
) -> tuple[list[Message], list[str | bytes]]:
    """Messages with one image part for each of the row's images, and the images. Paths are relative to `folder`."""
    listed = from_json(cell(row, "images", None) or cell(row, "image", None)) or []
    listed = listed if isinstance(listed, list) else [listed]
    if not reads_images and not any(_is_image(value, folder) for value in listed):
        listed = []  # an ordinary column, such as the name of a container's image
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    places = [part for part in parts if part.get("type") != "text"]
    kinds = {str(part.get("type")) for part in places} - {"image"}
    require(not kinds, f"messages can hold text and images, but not {', '.join(sorted(kinds))}")
    images = [_image(value, folder) for value in listed or places]
    marks = sum(text_of(message).count("<image>") for message in messages)
    if places:
        require(len(places) == len(images), f"the messages have {len(places)} image parts for {len(images)} images")
    elif images and marks:
        require(marks == len(images), f"the text has <image> {marks} times, for {len(images)} images")
        messages = [*map(_with_image_parts, messages)]
    elif images:
        first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
        text = {"type": "text", "text": text_of(messages[first])}
        messages = list(messages)
        messages[first] = messages[first] | {"content": [{"type": "image"}] * len(images) + [text]}
    return messages, images
