"""The fingerprint that release 0.1.0 gave the same data, so that its runs resume. Nothing is trained on what is here.

That release read some rows otherwise and did not follow templates exactly, and a fingerprint covers the tokens.
"""

import io
import re
from contextlib import redirect_stdout, suppress
from itertools import dropwhile
from typing import Any

from common.chat.messages import as_content, as_messages, text_of
from common.chat.template import MARK
from common.chat.tokenizer import Tokenizer
from common.data.columns import FIELD, PROMPT_COLUMNS, Columns, cell, first_present
from common.data.prompts import Fingerprint, PromptFormat
from common.data.readers import Row
from common.data.scored import Content, Scored, cells, shared_text
from common.episodes import Episode, Message
from common.errors import UserError
from common.rewards.answers import boxed, gold_answer, tagged

QUESTION = {"role": "user", "content": "."}


class _Tokenizer(Tokenizer):
    def __init__(self, todays: Tokenizer) -> None:
        vars(self).update(vars(todays))

    def render(self, messages: list[Message], open_reply: bool = True, options: Any = None) -> str:
        if not self.template:
            return super().render(messages)
        mode = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        talk = [self.template.content(message) for message in messages]
        return self.template.write(talk, {}, mode if open_reply else "")

    def _after_reply(self, messages: list[Message]) -> list[int]:
        talk = [QUESTION, {"role": "assistant", "content": MARK}, *messages]
        return self.encode(self.render(talk, open_reply=bool(messages)).partition(MARK)[2])

    def between_turns(self, episode: Episode, messages: list[Message]) -> list[int]:
        ids = self._after_reply(messages) if messages else []
        return ids[1:] if episode.ids[-1] in self.stop_ids and ids and ids[0] in self.stop_ids else ids

    def encode_reply(self, message: Message, finished: bool, episode: Episode | None = None) -> list[int]:
        end = ([i for i in self._after_reply([]) if i in self.stop_ids] or self.stop_ids)[:1] * finished
        if not (message.get("tool_calls") and self.templated):
            return self.encode(text_of(message)) + end
        ids = self.encode(self.render([QUESTION, message], open_reply=False).removeprefix(self.render([QUESTION])))
        return ids[: next((i for i, token in enumerate(ids) if token in self.stop_ids), len(ids))] + end


class _Columns(Columns):
    def _find_prompt(self, row: Row) -> str | None:
        return first_present(row, PROMPT_COLUMNS)

    def read(self, row: Row) -> tuple[Content, str]:
        def shown(field: re.Match[str]) -> str:
            value = cell(row, field[1]) if field[1] else field[0][0]
            return "" if value is None else str(value)

        whole = FIELD.fullmatch(self.template or f"{{{self.prompt}}}")
        content = as_content(cell(row, whole[1])) if whole and whole[1] else FIELD.sub(shown, str(self.template))
        gold = cell(row, self.answer) if self.answer else None
        prefill = (self.template or self.prompt) in ("prompt", "{prompt}")
        if isinstance(content, list) and content and content[-1]["role"] == "assistant" and not prefill:
            content, gold = content[:-1], text_of(content[-1]) if gold is None else gold
        gold = gold[0] if isinstance(gold, list) and len(gold) == 1 else gold
        text = "" if gold is None or gold != gold else str(gold)
        if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", text):
            return content, gold_answer(text)
        return content, (boxed(text) or tagged(text) or text.split("####"))[-1].strip()


class _Format(PromptFormat):
    def settings(self, row: Row) -> tuple[str | None, dict[str, Any]]:
        return self.system_prompt, {}

    def columns(self, first: Row) -> Columns:
        return _Columns(first, self.prompt, self.answer_column)

    def scored(self, row: Row, shape: str, columns: Columns | None) -> Scored:
        completions, scores = cells(row, shape)
        contents: list[Any] = [*map(as_content, completions)]
        if columns and (shape != "chosen" or self.prompt or columns.prompt in PROMPT_COLUMNS[:4]):
            prompt = columns.read(row)[0]
            return prompt, [_without_prompt(x, as_messages(prompt)) for x in contents], scores
        a, b = contents
        differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
        prompt = shared_text(a, b) if isinstance(a, str) else a[: next(differing, min(len(a), len(b)) - 1)]
        return prompt, [x[len(prompt) :] for x in contents], scores


def _without_prompt(content: Content, start: list[Message]) -> Content:
    if isinstance(content, str):
        return content
    repeats = content[: len(start)] == start
    return content[len(start) :] if repeats else [*dropwhile(lambda m: m["role"] != "assistant", content)]


def fingerprint(todays: str) -> str | None:
    if not isinstance(todays, Fingerprint):
        return None
    fields: dict[str, Any] = vars(todays.form) | {"tokenizer": _Tokenizer(todays.form.tokenizer)}
    with suppress(UserError), redirect_stdout(io.StringIO()):
        return todays.load(_Format(**fields))
    return None
