"""Find a row's prompt, gold answer and images among its columns."""

import mimetypes
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from common.chat.messages import PYTHON_TEXT, as_content, as_messages, from_json, from_transcript, text_of
from common.data.readers import NO_HEADER, Row, Rows, normal
from common.episodes import Message
from common.errors import UserError, brief, located, require
from common.extras.answers.matching import gold_answer

PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "messages", "text", "conversations", "instruction")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "solution", "target")
LAST_ROLES = {"user", "assistant", "system", "developer", "tool", "ipython", "function", "observation", "environment"}
CHOICES = {"choices", "options", "endings", "candidates", "answer_choices", "mc1_targets"}
ONE_CHOICE = re.compile(r"(?i:(?:option|choice|ending)[ _-]?([a-j\d]))|([A-J])")  # a column with a single choice
FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
PROMPT_SHAPES = (
    'A prompt looks like "2+2?" or like [{"role": "user", "content": "2+2?"}]. '
    "--prompt can also build one from text cells, by their dotted paths"
)
_MISSING = object()
_normal = lru_cache(maxsize=4096)(normal)


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    if not isinstance(value, dict):
        return _MISSING
    if name in value:
        return value[name]
    return next((cell for key, cell in value.items() if _normal(key) == _normal(name)), _MISSING)


def cell(row: Row, path: str, default: Any = _MISSING) -> Any:
    """The value of a column or dotted path. Letter case and spacing in the names are ignored."""
    value = _child(row, path)
    if value is _MISSING:
        value = row
        for name in path.split("."):
            value = _child(value, name)
    if value is _MISSING and default is _MISSING:
        raise UserError(f"there is no column {path!r}. The columns are {brief(list(row))}")
    return default if value is _MISSING else value


def first_present(row: Row, paths: Sequence[str]) -> str | None:
    absent = object()
    return next((path for path in paths if cell(row, path, absent) is not absent), None)


def template_fields(template: str | None) -> list[str]:
    return [name for name in FIELD.findall(template or "") if name]


def _choices(value: Any) -> Any:
    """The list of choices. TruthfulQA stores labels beside them, which would reveal the answer."""
    value = from_json(value)
    if isinstance(value, str) and re.fullmatch(r"(?s)\[.*\]|\{'.*\}", value):
        raise UserError(PYTHON_TEXT.format(brief(value, 60)))
    return value["choices"] if isinstance(value, dict) and "choices" in value else value


def laid_out(value: Any, lettered: bool = False) -> str:
    """Format a cell as text for the prompt. With `lettered`, choices get letters unless they already have them."""
    value = _choices(value) if lettered else value
    if isinstance(value, dict):
        labelled = isinstance(value.get("label"), list) and isinstance(value.get("text"), list)
        named = zip(value["label"], value["text"], strict=False) if labelled else value.items()
        return "\n".join(f"{key}{'.' if lettered else ':'} {laid_out(x)}" for key, x in named if x is not None)
    if not isinstance(value, list):
        return "" if value is None else str(value)
    items = [*map(laid_out, value)]
    pairs = [*zip(ascii_uppercase, items, strict=False)]
    if lettered and len(items) <= 26 and not all(re.match(rf"(?i)\(?{letter} ?[).:]", x) for letter, x in pairs):
        return "\n".join(f"{letter}. {item}" for letter, item in pairs)
    return f"[{', '.join(items)}]" if all(isinstance(x, int | float) for x in value) else "\n".join(items)


def content_of(value: Any, column: str, fix: str) -> str | list[Message]:
    """A cell as text or messages. An error names its column."""
    try:
        return as_content(value)
    except UserError as error:
        raise UserError(f"in the column {column!r}, {error}. {fix}") from None


def fill(template: str, row: Row) -> str | list[Message]:
    """Replace each `{column}` with its cell. Braces inside a cell are not replaced again."""
    if (match := FIELD.fullmatch(template)) and match[1]:
        return content_of(cell(row, match[1]), match[1], PROMPT_SHAPES)

    def replace(field: re.Match[str]) -> str:
        if not field[1]:
            return field[0][0]
        value = cell(row, field[1])
        if isinstance(value, list) and any(isinstance(x, dict) and x.keys() & {"role", "from"} for x in value):
            fix = f"--prompt can only be {field[0]!r}. Use --system-prompt"
            raise UserError(f"the column {field[1]!r} contains messages, so {fix}")
        return laid_out(value, lettered=normal(field[1]) in CHOICES)

    return FIELD.sub(replace, template)


class Columns:
    """The columns of one source, chosen from its first row unless flags name them."""

    def __init__(
        self, row: Row, template: str | None, answer: str | None, transcripts: bool = False, optional: bool = False
    ) -> None:
        """With `transcripts`, `Human: ... Assistant: ...` becomes messages. An `optional` prompt may be absent."""
        self.template, self.transcripts, self.optional = template, transcripts, optional
        self.prompt = first_present(row, PROMPT_COLUMNS)
        parts = [laid_out(cell(row, name, None)) for name in ("instruction", "output")]
        if self.prompt == "text" and all(part and part in laid_out(cell(row, "text")) for part in parts):
            self.prompt = "instruction"  # Alpaca's `text` is the whole example, with its answer
        self.alpaca = not template and self.prompt == "instruction"
        self.answer = answer or first_present(row, (*ANSWER_COLUMNS, "output") if self.alpaca else ANSWER_COLUMNS)
        self.used = [name for name in (self.prompt, self.answer) if name]
        if self.alpaca:
            self.used.append("input")
        self.choices = next((name for name in template_fields(template) if normal(name) in CHOICES), None)
        self.numbers_are_indices = False  # see `study_choices`
        if not (template or self.prompt or optional):
            table = f". {NO_HEADER}" if all(isinstance(value, str) for value in row.values()) else ""
            fix = f'Pass a template: --prompt "Solve: {{column}}"{table}'
            raise UserError(f"no usual prompt column is among {brief(list(row))}. {fix}")

    def __str__(self) -> str:
        has_replies = self.prompt in ("messages", "conversations")
        gold = self.answer or ("the last assistant message" if has_replies else "no column")
        more = " and any input" if self.alpaca else ""
        return f"prompt from {self.template or self.prompt!r}{more}, gold answer from {gold}"

    @property
    def has_prefill(self) -> bool:
        """In a `prompt` column, a final assistant message is a prefill. In other columns it is the answer."""
        return (self.template or self.prompt) in ("prompt", "{prompt}")

    @property
    def shows_answer(self) -> bool:
        """Whether the template has the gold answer's column, a part of it, or an object that contains it."""
        answer = normal(self.answer or "") + "."
        fields = [normal(name) + "." for name in template_fields(self.template)]
        return any(field.startswith(answer) or answer.startswith(field) for field in fields)

    def studied(self, rows: Rows) -> Rows:
        """The same rows, once all that `read` must know of them is known."""
        if not (self.choices and self.answer):
            return rows
        self.study_choices(listed := list(rows))
        return iter(listed)

    def study_choices(self, rows: Sequence[tuple[str, Row]]) -> None:
        """A gold answer such as "2" may be a choice's index or its text. Decide once for the whole column."""
        numbers = []  # for each such row: where it is, and whether the gold can be a text, and an index
        for where, row in rows:
            with located(where):
                choices, gold = _choices(cell(row, self.choices or "")), cell(row, self.answer or "")
            if isinstance(choices, list) and isinstance(gold, str) and gold.isdecimal():
                numbers.append((where, gold in map(str, choices), len(gold) < 3 and int(gold) < len(choices)))
        self.numbers_are_indices = not all(is_text for _, is_text, _ in numbers)
        if numbers and all(is_text and is_index for _, is_text, is_index in numbers):
            fix = "Give the choices' letters instead."
            raise UserError(f"{numbers[0][0]}: every gold answer may be a choice's index or its text. {fix}")

    def _require_choices_shown(self, row: Row, content: str | list[Message], gold: Any) -> None:
        """No column enters the prompt by itself, and a question without its choices is another question."""
        labels = {match[1] or match[2]: name for name in row if (match := ONE_CHOICE.fullmatch(name))}
        has_index = False
        if len(labels) > 1:
            fields = [f"{label.upper()}. {{{name}}}" for label, name in labels.items()]
            choices = [row[name] for name in labels.values()]
        elif column := next((name for name in row if _normal(name) in CHOICES and row[name]), None):
            has_index = type(gold) is int  # which means nothing until the choices have letters
            fields, choices = [f"{{{column}}}"], _choices(row[column])
        else:
            return
        if isinstance(choices, dict):
            choices = choices.get("text") or [*choices.values()]
        asked = "\n".join(map(text_of, as_messages(content)))
        shown = all(laid_out(x) in asked for x in (choices if isinstance(choices, list) else [choices]))
        if shown and not has_index:
            return
        question = f"{{{self.prompt}}}"
        template = "\\n".join([question, *fields])
        fix = f"Pass --prompt $'{template}'" if isinstance(content, str) else "Put them in the messages, with letters"
        cause = f"the row has choices, {brief(choices, 60)}, which the prompt does not list for the model"
        raise UserError(
            f"{cause}. {fix}. To use the prompt and the gold answer as they are, pass --prompt '{question}'"
        )

    def read(self, row: Row, needs_gold: bool = False) -> tuple[str | list[Message], str]:
        """The prompt and the gold answer, which is empty if there is none."""
        content = fill(self.template or (f"{{{self.prompt}}}" if self.prompt else ""), row)
        if self.alpaca and isinstance(content, str) and (more := laid_out(cell(row, "input", None))).strip():
            content = f"{content}\n\n{more}"
        content = from_transcript(content) if self.transcripts else content
        gold = cell(row, self.answer) if self.answer else None
        if isinstance(content, list) and content and content[-1]["role"] == "assistant" and not self.has_prefill:
            content, gold = content[:-1], text_of(content[-1]) if gold is None else gold
        elif isinstance(content, list) and content and content[-1]["role"] not in LAST_ROLES:
            cause = f"the last message has the role {brief(content[-1]['role'])}, and may be the answer"
            raise UserError(f"{cause}. Call its role user or assistant")
        if not (self.template or self.optional):
            self._require_choices_shown(row, content, gold)
        choices = _choices(cell(row, self.choices)) if self.choices else None
        if self.numbers_are_indices and re.fullmatch(r"\d\d?", str(gold)):
            gold = int(str(gold))
        if isinstance(choices, list) and type(gold) is int:  # the gold is an index, but the model sees letters
            fix = "Give the choices' letters instead"
            require(
                0 <= gold < min(len(choices), 26), f"the gold answer {gold} is not a 0-based index of a choice. {fix}"
            )
            gold = ascii_uppercase[gold]
        try:
            return content, gold_answer(gold)
        except UserError:
            if needs_gold:
                raise
            return content, str(gold)  # no reward reads it, so it may have any shape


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
