"""Notice columns that look like a part of the question and are not in the prompt."""

import re
from typing import Any

from common.chat.messages import as_messages, text_of
from common.data.columns import CHOICES, Columns, laid_out
from common.data.readers import Row, normal
from common.episodes import Message

# The names of such parts, before the question and after it.
_BEFORE = re.compile(r"(body|context|passage|story|article|paragraph|premise|table|document|instruction)s?")
_AFTER = re.compile("|".join([*CHOICES, "input", "hypothesis", "(answer_?|op)?[a-e]", "(option|choice).*"]))
# Long text in these is no part of it.
_NOT_ASKED = re.compile(
    r"answer|solution|target|truth|rational|expla|reason|respon|output|complet|chosen|reject|reward|system|tool"
    r"|kwargs|image|source|meta|extra|label"
)


def left_out(row: Row, content: str | list[Message], columns: Columns | None) -> str | None:
    """A warning, if there are any. Without `columns`, the prompt is the shared start of a pair."""
    asked = "\n".join(text_of(message) for message in as_messages(content))
    used = {columns.prompt, normal(columns.answer or ""), "text" * columns.alpaca} if columns else set()

    def is_part(name: str, value: Any) -> bool:
        key = normal(name)
        named = _BEFORE.fullmatch(key) or _AFTER.fullmatch(key)
        prose = isinstance(value, str) and len(value.split()) >= 8 and not _NOT_ASKED.search(key)
        return bool(named or prose) and key not in used and laid_out(value).strip() not in asked

    if not (unused := [name for name, value in row.items() if is_part(name, value)]):
        return None
    cause = f"the prompt leaves out the column {', '.join(unused)}. If the question needs it"
    if columns and columns.prompt and not isinstance(content, str):
        return f"{cause}, add it to the messages"
    own = [name for name in row if columns and normal(name) == columns.prompt]
    own += ["input"] if columns and columns.alpaca and "input" in row else []
    after = [name for name in unused if _AFTER.fullmatch(normal(name))]
    template = "\\n\\n".join(f"{{{name}}}" for name in [*(x for x in unused if x not in after), *own, *after])
    return f"{cause}, pass --prompt $'{template}'"
