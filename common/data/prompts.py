"""Load prompts: read, render and tokenize the rows, drop unusable ones, and print a report."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from common import parts
from common.chat.control import BREAK
from common.chat.messages import (
    PYTHON_TEXT,
    as_messages,
    from_json,
    is_list_of_dicts,
    json_object,
    normal,
    text_of,
    with_system,
    without_nulls,
)
from common.chat.tokenizer import Tokenizer
from common.console import code_block, say
from common.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, Columns, cell, columns_class, template_fields
from common.data.images import with_images
from common.data.readers import Row, read_rows
from common.episodes import Message, Prompt
from common.errors import UserError, brief, located, require

MAX_CHARS_PER_TOKEN = 256  # no token is longer
CHUNK_ROWS = 512
# Columns that reach the model through `PromptFormat`, beside the prompt's text.
SETTING_COLUMNS = ("system", "tools", "chat_template_kwargs", "image", "images")


class Tally:
    """Counts the dropped rows of a source by reason, for the start-up report."""

    def __init__(self, source: str, held_out: bool) -> None:
        self.source, self.held_out = f"{source} (held out)" if held_out else source, held_out
        self.dropped: dict[str, list[str]] = defaultdict(list)  # for each reason, the locations of its rows
        self.warnings: dict[str, str] = {}  # for each warning, the location of the first row that caused it

    def drop(self, where: str, reason: str) -> None:
        self.dropped[reason].append(where)

    def drop_too_long(self, where: str, reason: str) -> None:
        """Drop a row that is too long. A held-out row is refused: a score without it would not be the set's score."""
        fix = "An evaluation must cover every row, so remove this one from the file, or allow fewer new tokens."
        require(not self.held_out, f"{where}: {reason}. {fix}")
        self.drop(where, reason)

    def report(self, kept: int, unit: str, columns: object) -> None:
        lines = "".join(f"\n  dropped {len(x):,}: {reason} (first at {x[0]})" for reason, x in self.dropped.items())
        require(kept, f"{self.source} has no usable rows; {columns}.{lines}")
        say(f"{self.source}: kept {kept:,} {unit}, dropped {sum(map(len, self.dropped.values())):,}; {columns}.{lines}")
        for warning, where in self.warnings.items():
            say(f"Warning: {warning} (first at {where}).")


@dataclass(frozen=True)
class PromptFormat:
    """How rows become prompts. Most fields are the flags of the same names."""

    tokenizer: Tokenizer
    _: KW_ONLY
    prompt: str | None = None
    system_prompt: str | None = None
    answer_column: str | None = None
    max_prompt_tokens: int = 1024
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # the chat template's variables, with `tools`
    may_be_empty: bool = False  # true if an environment's `reset` can add to the prompt
    one_turn: bool = True  # false if tools or an environment can tell the model more

    def rows(self, source: str, held_out: bool, more_columns: Sequence[str] = ()) -> list[tuple[str, Row]]:
        """Each row with its location. There is at least one."""
        if source in parts.BUILT_IN_TASKS:
            return list(parts.answers().TASKS[source].numbered(held_out))
        named = [*template_fields(self.prompt), self.answer_column or "answer", *more_columns]
        known = {normal(name) for name in (*PROMPT_COLUMNS, *ANSWER_COLUMNS, *named)}
        gold = [normal(self.answer_column)] if self.answer_column else ANSWER_COLUMNS
        rows = list(read_rows(source, known, held_out, gold))
        require(rows, f"{source} has no rows.")
        return rows

    def columns(self, rows: Sequence[tuple[str, Row]], optional: bool) -> Columns:
        kind = columns_class([row for _, row in rows], self.prompt)
        return kind(rows[0][1], self.prompt, self.answer_column, self.tokenizer.templated, optional)

    def unused(self, rows: Iterable[Row], used: Iterable[str]) -> str:
        """A line for the start-up report that lists the columns that the model does not see."""
        known = {normal(path.partition(".")[0]) for path in (*used, *SETTING_COLUMNS)}
        names = [name for name in dict.fromkeys(chain.from_iterable(rows)) if normal(name) not in known]
        if not names or self.prompt or self.may_be_empty:
            return ""
        fix = "If the question needs one, put it in a --prompt template, or in the row's messages"
        return f".\n  Columns that the model does not see: {brief(names)}. {fix}"

    def settings(self, row: Row) -> tuple[str | None, dict[str, Any]]:
        """The row's system message, and the template's variables."""
        system, options = cell(row, "system", None), self.options
        if own := cell(row, "chat_template_kwargs", None):
            options = options | without_nulls(json_object(own, "chat_template_kwargs"))
        tools = from_json(cell(row, "tools", None))
        if isinstance(tools, str) and tools.startswith("[{'"):
            raise UserError(PYTHON_TEXT.format(brief(tools, 60)))
        # A `tools` column that does not contain schemas is treated as an ordinary column.
        if tools and is_list_of_dicts(tools) and "tools" not in self.options:
            options = options | {"tools": without_nulls(tools)}
        own_system = system if isinstance(system, str) and system.strip() else None
        return own_system if self.system_prompt is None else self.system_prompt, options

    def _render(self, source: str, prompt: Prompt) -> str:
        """Also sets the prompt's `system`, `options` and `images`."""
        folder = Path(source).expanduser().parent
        messages, images = with_images(prompt.columns, as_messages(prompt.content), folder, self.tokenizer.reads_images)
        if images and not prompt.images:
            prompt.images = images
        prompt.system, prompt.options = self.settings(prompt.columns)
        if self.system_prompt is None and prompt.system:  # a `system` column goes before the row's system message
            own = [text_of(message) for message in messages if message["role"] == "system"]
            prompt.system = "\n\n".join(dict.fromkeys([prompt.system, *own]))
        name = self.tokenizer.source.name
        require(self.tokenizer.reads_images or not images, f"the row has an image, but {name} reads only text")
        is_dialogue = any(message["role"] == "assistant" for message in messages[:-1])
        if is_dialogue and not (self.tokenizer.templated or "prompt_ids" in prompt.columns):  # rollouts keep their ids
            cause = f"the prompt is a dialogue, and without a chat template {name} would not see who says what"
            raise UserError(
                f'{cause}. Use a chat model, or write the prompt as one text, as in "Q: 1+1?\\nA: 2\\nQ: ..."'
            )
        if not (images or self.may_be_empty) and not any(text_of(message).strip() for message in messages):
            return ""
        return self.tokenizer.render(with_system(messages, prompt.system), options=prompt.options)

    def _warn(self, where: str, prompt: Prompt, text: str, tally: Tally) -> None:
        template = self.tokenizer.template
        if BREAK in text and template:
            fix = "If the rows are already in the model's format, pass --no-chat-template"
            tally.warnings.setdefault(f"a control token that is typed in a prompt is read as plain text. {fix}", where)
        for name in prompt.options:
            if not (template and name in template.source + template.with_tools):
                tally.warnings.setdefault(f"the model never sees `{name}`, which its template does not read", where)

    def encoded_again(self, prompt: Prompt) -> Prompt:
        """For a prompt whose content has changed."""
        text = self._render("", prompt)
        if prompt.images:
            ids = self.tokenizer.encode_with_images(text, prompt.images)
        else:
            (ids,) = self.tokenizer.encode_prompts([text])
        return replace(prompt, ids=array("i", self.tokenizer.checked(ids)))

    def _far_over(self, text: str, limit: int) -> bool:
        """Whether a prefix of the text already has too many tokens. This avoids tokenizing a huge prompt whole."""
        size = 8 * max(limit, MAX_CHARS_PER_TOKEN)
        while size < len(text):
            if len(self.tokenizer.encode(text[:size])) > limit + MAX_CHARS_PER_TOKEN:  # the cut may break up a token
                return True
            size *= 2
        return False

    def encode(
        self, source: str, rows: Iterator[tuple[str, Prompt]], tally: Tally, reply_tokens: int
    ) -> Iterator[tuple[str, Prompt]]:
        """Fill in the prompts' ids and images. Prompts that are empty or too long are dropped, never truncated."""
        model = self.tokenizer.source
        room = model.context - (0 if model.kind == "encoder-decoder" else reply_tokens)
        limit, reason = self.max_prompt_tokens, f"over --max-prompt-tokens {self.max_prompt_tokens}"
        if room <= limit or tally.held_out:
            limit = room
            reason = f"no room for {reply_tokens} new tokens (--max-new-tokens) in the context of {model.context}"
        while chunk := list(islice(rows, CHUNK_ROWS)):
            texts = []  # None for a prompt that is far over the limit
            for where, prompt in chunk:
                with located(where):
                    text = self._render(source, prompt)
                    self._warn(where, prompt, text, tally)
                    texts.append(None if self._far_over(text, limit) else text)
            encoded = self.tokenizer.encode_prompts([text or "" for text in texts])
            for (where, prompt), rendered, ids in zip(chunk, texts, encoded, strict=True):
                if rendered and prompt.images:
                    with located(where):
                        ids = self.tokenizer.encode_with_images(rendered, prompt.images)
                if rendered is None or len(ids) > limit:
                    tally.drop_too_long(where, reason)
                elif not (rendered and ids):
                    tally.drop(where, "empty prompt")
                else:
                    with located(where):
                        prompt.ids = array("i", self.tokenizer.checked(ids))
                    yield where, prompt

    def show(self, prompt: Prompt) -> None:
        text = self.tokenizer.decode([i for i in prompt.ids if i not in self.tokenizer.placeholder_ids], special=True)
        text = text if len(text) <= 2000 else f"{text[:1000]}\n[...]\n{text[-1000:]}"
        gold = f"\nIts gold answer: {brief(prompt.gold)}" if prompt.gold else ""
        say(f"The first prompt, as the model sees it:\n{code_block(text)}{gold}")


def new_prompt(content: str | list[Message], row: Row, number: int, gold: str = "") -> Prompt:
    return Prompt((), content, row, gold, row=number, id=fingerprint([row], lambda x: x))


def load_prompts(
    source: str, form: PromptFormat, reply_tokens: int, needs_gold: bool, held_out: bool = False
) -> list[Prompt]:
    rows = form.rows(source, held_out)
    where, first = rows[0]
    with located(where):
        columns = form.columns(rows, optional=form.may_be_empty)
        fix = "Name it with --answer-column, or choose another --reward"
        cause = f"the reward needs a gold answer, and no usual column is among {brief(list(first))}"
        require(not needs_gold or columns.answer or columns.read(first)[1], f"{cause}. {fix}")
    columns.study(rows)
    tally = Tally(source, held_out)
    no_gold = "empty gold answer, a mark such as NaN, or boxes that differ"
    no_gold += f". --answer-column can name another of {brief(list(first))}"

    def read() -> Iterator[tuple[str, Prompt]]:
        for number, (where, row) in enumerate(rows, 1):
            with located(where):
                content, gold = columns.read(row)
            if needs_gold and not gold:
                tally.drop(where, no_gold)
            else:
                yield where, new_prompt(content, row, number, gold)

    prompts = [prompt for _, prompt in form.encode(source, read(), tally, reply_tokens)]
    unused = "" if source in parts.BUILT_IN_TASKS else form.unused((prompt.columns for prompt in prompts), columns.used)
    tally.report(len(prompts), "rows", f"{columns}{unused}")
    if form.one_turn and len({(*x.ids, *x.images) for x in prompts}) == 1 and len({x.gold for x in prompts}) > 1:
        fix = f'Name the question\'s column as --prompt "{{column}}". The columns are {brief(list(first))}.'
        raise UserError(f"{where}: every row has this same prompt, but their gold answers differ; {columns}. {fix}")
    if needs_gold and columns.shows_answer:
        cause = f"--prompt shows the column {columns.answer!r}, and the reward compares completions with that column"
        say(f"Warning: {cause}. A completion that only copies it is rewarded.")
    return prompts


def held_out_sources(dataset: Sequence[str], eval_dataset: Sequence[str]) -> Sequence[str]:
    """The sources to evaluate on. A built-in task has its own held-out rows."""
    return eval_dataset or [source for source in dataset if source in parts.BUILT_IN_TASKS]


def fingerprint(items: Sequence[object], describe: Callable[..., object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(ascii(describe(item)).encode())
    return digest.hexdigest()[:16]


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass
class Order:
    """The order of `size` items, shuffled again for each epoch. Checkpoints store its fields."""

    size: int
    seed: int
    position: int = 0

    def take(self, count: int) -> list[int]:
        places = range(self.position, self.position + count)
        self.position += count
        return [int(_permutation(self.size, self.seed, place // self.size)[place % self.size]) for place in places]
