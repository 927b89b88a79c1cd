"""The fingerprint that release 0.1.0 gave the same data, so that its runs resume. Nothing is trained on what is here.

That release did not follow templates exactly, and a fingerprint covers the tokens.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from common.chat.messages import text_of
from common.chat.template import MARK
from common.chat.tokenizer import Tokenizer
from common.data.prompts import PromptFormat
from common.episodes import Episode, Message
from common.errors import UserError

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


class _Format(PromptFormat):
    def settings(self, row: Any) -> tuple[str | None, dict[str, Any]]:
        return self.system_prompt, {}


class Fingerprint(str):
    """Today's, which can also tell the earlier one by loading the data again."""

    form: PromptFormat
    load: Callable[[PromptFormat], str]

    @classmethod
    def of(cls, value: str, form: PromptFormat, load: Callable[[PromptFormat], str]) -> "Fingerprint":
        self = cls(value)
        self.form, self.load = form, load
        return self

    def __reduce__(self) -> Any:
        return str, (str(self),)

    def in_format_1(self) -> str | None:
        tokenizer = _Tokenizer(self.form.tokenizer)
        fields: dict[str, Any] = vars(self.form) | {"tokenizer": tokenizer}
        try:
            with redirect_stdout(io.StringIO()):
                return self.load(_Format(**fields))
        except UserError:
            return None
