"""Rows in the shapes of well-known data sets: Alpaca, ShareGPT, transcripts and multiple choice."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from common.chat.messages import (
    PYTHON_TEXT,
    SPEAKERS,
    as_content,
    as_messages,
    from_json,
    is_list_of_dicts,
    normal,
    text_of,
)
from common.data.columns import CHOICES, ONE_CHOICE, Columns, Content, cell, first_present, laid_out, template_fields
from common.data.readers import Row
from common.episodes import Message
from common.errors import UserError, brief, located, require

SHAREGPT_SPEAKERS = SPEAKERS | {"observation": "tool"}


def _from_sharegpt(message: Message) -> Message:
    if not message.keys() >= {"from", "value"}:
        return message
    role = SHAREGPT_SPEAKERS.get(str(message["from"]).casefold())
    require(role, f"a message is from {brief(message['from'], 40)}, and not one of {', '.join(SHAREGPT_SPEAKERS)}")
    return {"role": role, "content": message["value"]}


def _choices(value: Any) -> Any:
    """The list of choices. TruthfulQA stores labels beside them, which would reveal the answer."""
    value = from_json(value)
    if isinstance(value, str) and re.fullmatch(r"(?s)\[.*\]|\{'.*\}", value):
        raise UserError(PYTHON_TEXT.format(brief(value, 60)))
    return value["choices"] if isinstance(value, dict) and "choices" in value else value


def _lettered(value: Any) -> str:
    """The choices get letters, unless they already have them."""
    choices = _choices(value)
    if isinstance(choices, list) and len(choices) <= 26:
        pairs = [*zip(ascii_uppercase, map(laid_out, choices), strict=False)]
        if not all(re.match(rf"(?i)\(?{letter} ?[).:]", item) for letter, item in pairs):
            return "\n".join(f"{letter}. {item}" for letter, item in pairs)
    return laid_out(choices, separator=".")


class ShapedColumns(Columns):
    def __init__(
        self, row: Row, template: str | None, answer: str | None, chat: bool = False, optional: bool = False
    ) -> None:
        super().__init__(row, template, answer, chat, optional)
        pieces = [laid_out(cell(row, name, None)) for name in ("instruction", "output")]
        if self.prompt == "text" and all(piece and piece in laid_out(cell(row, "text")) for piece in pieces):
            self.prompt = self.used[0] = "instruction"  # Alpaca's `text` is the whole example, with its answer
        self.alpaca = not template and self.prompt == "instruction"
        if self.alpaca:
            self.answer = self.answer or first_present(row, ["output"])
            self.used += ["input", self.answer or "output"]
        self.choices = next((name for name in template_fields(template) if normal(name) in CHOICES), None)
        self.numbers_are_indices = False  # see `study`

    def __str__(self) -> str:
        return super().__str__().replace(",", " and any input,", 1) if self.alpaca else super().__str__()

    def as_content(self, value: Any) -> Content:
        if isinstance(value, str) and '"from"' in value and '"value"' in value:
            value = from_json(value)
        messages = [value] if isinstance(value, dict) else value
        return as_content([*map(_from_sharegpt, messages)] if is_list_of_dicts(messages) else value)

    def as_text(self, value: Any, column: str) -> str:
        return _lettered(value) if normal(column) in CHOICES else laid_out(value)

    def as_dialogue(self, content: Content) -> Content:
        """For a chat model, a `Human: ... Assistant: ...` transcript becomes messages."""
        if not (self.chat and isinstance(content, str) and re.match(r"(?s)(?=\s*Human:).*\n\nAssistant:", content)):
            return content
        _, *pieces = re.split(r"\n\n(Human|Assistant):", "\n\n" + content.lstrip())
        turns = zip(pieces[::2], pieces[1::2], strict=True)
        return [{"role": SPEAKERS[who.lower()], "content": text.strip()} for who, text in turns]

    def study(self, rows: Sequence[tuple[str, Row]]) -> None:
        """A gold answer such as "2" may be a choice's index or its text. Decide once for the whole column."""
        if not (self.choices and self.answer):
            return
        numbers = []  # for each such row: where it is, and whether the gold can be a text, and an index
        for where, row in rows:
            with located(where):
                choices, gold = _choices(cell(row, self.choices)), cell(row, self.answer)
            if isinstance(choices, list) and isinstance(gold, str) and gold.isdecimal():
                numbers.append((where, gold in map(str, choices), len(gold) < 3 and int(gold) < len(choices)))
        self.numbers_are_indices = not all(is_text for _, is_text, _ in numbers)
        if numbers and all(is_text and is_index for _, is_text, is_index in numbers):
            fix = "Give the choices' letters instead."
            raise UserError(f"{numbers[0][0]}: every gold answer may be a choice's index or its text. {fix}")

    def _require_choices_shown(self, row: Row, content: Content, gold: Any) -> None:
        """No column enters the prompt by itself, and a question without its choices is another question."""
        labels = {match[1] or match[2]: name for name in row if (match := ONE_CHOICE.fullmatch(name))}
        has_index = False
        if len(labels) > 1:
            fields = [f"{label.upper()}. {{{name}}}" for label, name in labels.items()]
            choices = [row[name] for name in labels.values()]
        elif column := next((name for name in row if normal(name) in CHOICES and row[name]), None):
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

    def split(self, row: Row, content: Content) -> tuple[Content, Any]:
        if isinstance(content, str):
            if self.alpaca and (more := laid_out(cell(row, "input", None))).strip():
                content = f"{content}\n\n{more}"
            content = self.as_dialogue(content)
            if isinstance(content, list) and not content[-1]["content"]:  # the transcript ends with a speaker's name
                content = content[:-1]
        content, gold = super().split(row, content)
        if not (self.template or self.optional):
            self._require_choices_shown(row, content, gold)
        choices = _choices(cell(row, self.choices)) if self.choices else None
        if self.numbers_are_indices and re.fullmatch(r"\d\d?", str(gold)):
            gold = int(str(gold))
        if isinstance(choices, list) and type(gold) is int:  # the gold is an index, but the model sees letters
            cause = f"the gold answer {gold} is not a 0-based index of a choice"
            require(0 <= gold < min(len(choices), 26), f"{cause}. Give the choices' letters instead")
            gold = ascii_uppercase[gold]
        return content, gold
