"""Find a row's prompt and gold answer among its columns."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from common import parts
from common.chat.messages import as_content, normal, text_of
from common.data.readers import NO_HEADER, Row
from common.episodes import Message
from common.errors import UserError, brief

Content = str | list[Message]
PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "messages", "text", "conversations", "instruction")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "solution", "target")
LAST_ROLES = {"user", "assistant", "system", "developer", "tool", "ipython", "function", "observation", "environment"}
CHOICES = {"choices", "options", "endings", "candidates", "answer_choices", "mc1_targets"}
ONE_CHOICE = re.compile(r"(?i:(?:option|choice|ending)[ _-]?([a-j\d]))|([A-J])")  # a column with a single choice
SPEAKER = re.compile(r"""Human:|['"]from['"]""")  # in a transcript, or in ShareGPT's messages
NO_GOLD = r"(?i)nan|null|n/a|#n/a|#div/0!|#(?:value|ref|num|null)!|#name\?"  # in tables
MORE_THAN_GOLD = r"\\boxed|<answer>|####|\)\s*$"  # a solution with a marked result, or a number with a unit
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


def laid_out(value: Any, separator: str = ":") -> str:
    """Format a cell as text for the prompt. The separator follows each key of a dict."""
    if isinstance(value, dict):
        labelled = isinstance(value.get("label"), list) and isinstance(value.get("text"), list)
        named = zip(value["label"], value["text"], strict=False) if labelled else value.items()
        return "\n".join(f"{key}{separator} {laid_out(x)}" for key, x in named if x is not None)
    if not isinstance(value, list):
        return "" if value is None else str(value)
    items = [*map(laid_out, value)]
    return f"[{', '.join(items)}]" if all(isinstance(x, int | float) for x in value) else "\n".join(items)


def gold_answer(value: object) -> str:
    """The answer in a gold cell. Empty unless it has one."""
    text = "" if value is None or re.fullmatch(NO_GOLD, str(value).strip()) else str(value)
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", text):  # as Python and spreadsheets write small and large numbers
        return format(Decimal(text), "f")
    if isinstance(value, list) or re.search(MORE_THAN_GOLD, text):
        return parts.answers().gold_within(value)
    return text.strip()


class Columns:
    """The columns of one source, chosen from its first row unless flags name them.

    extras/formats/shapes.py has a subclass for rows in other shapes. `columns_class` chooses between the two.
    """

    choices: str | None = None  # the column of a question's choices, which only that subclass reads

    def __init__(
        self, row: Row, template: str | None, answer: str | None, chat: bool = False, optional: bool = False
    ) -> None:
        """`chat` says that the model has a chat template. An `optional` prompt may be absent."""
        self.template, self.chat, self.optional = template, chat, optional
        self.prompt = first_present(row, PROMPT_COLUMNS)
        self.answer = answer or first_present(row, ANSWER_COLUMNS)
        self.used = [name for name in (self.prompt, self.answer) if name]
        if not (template or self.prompt or optional):
            table = f". {NO_HEADER}" if all(isinstance(value, str) for value in row.values()) else ""
            fix = f'Pass a template: --prompt "Solve: {{column}}"{table}'
            raise UserError(f"no usual prompt column is among {brief(list(row))}. {fix}")

    def __str__(self) -> str:
        has_replies = self.prompt in ("messages", "conversations")
        gold = self.answer or ("the last assistant message" if has_replies else "no column")
        return f"prompt from {self.template or self.prompt!r}, gold answer from {gold}"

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

    def study(self, rows: Sequence[tuple[str, Row]]) -> None:
        """Learn what `read` must know of all rows. Plain rows need nothing."""

    def as_content(self, value: Any) -> Content:
        return as_content(value)

    def as_text(self, value: Any, column: str) -> str:
        return laid_out(value)

    def as_dialogue(self, content: Content) -> Content:
        """Messages, if the text is a transcript. Plain rows have none."""
        return content

    def content(self, value: Any, column: str, fix: str) -> Content:
        """A cell as text or messages. An error names its column."""
        try:
            return self.as_content(value)
        except UserError as error:
            raise UserError(f"in the column {column!r}, {error}. {fix}") from None

    def fill(self, row: Row) -> Content:
        """The prompt's column, or the template with each `{column}` replaced. Braces inside a cell stay."""
        template = self.template or (f"{{{self.prompt}}}" if self.prompt else "")
        if (match := FIELD.fullmatch(template)) and match[1]:
            return self.content(cell(row, match[1]), match[1], PROMPT_SHAPES)

        def replace(field: re.Match[str]) -> str:
            if not field[1]:
                return field[0][0]
            value = cell(row, field[1])
            if isinstance(value, list) and any(isinstance(x, dict) and x.keys() & {"role", "from"} for x in value):
                fix = f"--prompt can only be {field[0]!r}. Use --system-prompt"
                raise UserError(f"the column {field[1]!r} contains messages, so {fix}")
            return self.as_text(value, field[1])

        return FIELD.sub(replace, template)

    def split(self, row: Row, content: Content) -> tuple[Content, Any]:
        """The filled prompt without any answer at its end, and the cell that holds the gold answer."""
        gold = cell(row, self.answer) if self.answer else None
        if isinstance(content, str) or not content:
            return content, gold
        if content[-1]["role"] == "assistant" and not self.has_prefill:
            return content[:-1], text_of(content[-1]) if gold is None else gold
        if content[-1]["role"] not in LAST_ROLES:
            cause = f"the last message has the role {brief(content[-1]['role'])}, and may be the answer"
            raise UserError(f"{cause}. Call its role user or assistant")
        return content, gold

    def read(self, row: Row) -> tuple[Content, str]:
        """The prompt and the gold answer, which is empty if there is none."""
        content, gold = self.split(row, self.fill(row))
        return content, gold_answer(gold)


def columns_class(rows: Sequence[Row], template: str | None) -> type[Columns]:
    """The subclass also reads plain rows, so a sign of another shape in any row or the template is enough."""
    names = {name for row in rows for name in row}
    by_name = any(normal(name) in (*CHOICES, "instruction") or ONE_CHOICE.fullmatch(name) for name in names)
    if by_name or any(SPEAKER.search(repr(each)) for each in (template, *rows)):
        return parts.formats().ShapedColumns
    return Columns
