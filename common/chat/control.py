"""Keep text as text. A control token that is typed in a row, or returned by a tool, must not become that token.

`escape` breaks each one with a character that Unicode reserves for such use. The template passes that on, and a copy of
the tokenizer deletes it after looking for control tokens and before reading the rest.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, normalizers

from common.errors import require

BREAK = "\ufdd0"
# These cannot begin or end a turn. They are tokens wherever they are typed, and rewards see them.
TAGS = re.compile(r"</?(think|thinking|reasoning|answer)>")


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str, sample_text: str) -> None:
        """Some families do not mark as special what they write in `sample_text`, or around a tool's result."""
        self.tokenizer = tokenizer
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
        added = {text: token for text, token in added.items() if not TAGS.fullmatch(text)}
        special = {text for text, token in added.items() if token.special}
        marks = {text for text in added if re.fullmatch(r"[<\[].+[>\]]", text)}
        self.special = any_of(special)
        self.any = any_of(special | {text for text in marks if text in sample_text})
        self._in_results = any_of(special | {text for text in marks if text in template})
        self._texts = special | marks

    def escape(self, value: Any, result: bool = False) -> Any:
        """Text, or anything of JSON's shapes. `result` is for what a tool returned."""
        if isinstance(value, dict):
            return {self.escape(key, result): self.escape(item, result) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, result) for item in value]
        if not isinstance(value, str):
            return value
        return (self._in_results if result else self.any).sub(lambda token: BREAK.join(token[0]), value)

    @cached_property
    def speller(self) -> Any:
        """The tokenizer for text that holds a BREAK."""
        speller = copy.deepcopy(self.tokenizer)
        backend = getattr(speller, "backend_tokenizer", None)
        require(backend, "the text holds a control token, which this model's tokenizer cannot spell out")
        assert backend is not None
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and token.content in self._texts:  # it would be looked for after the deletion
                flags = {name: getattr(token, name) for name in ("special", "lstrip", "rstrip")}
                backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        return speller

    def spell(self, text: str) -> list[int]:
        ids = self.speller(text, add_special_tokens=False, verbose=False)["input_ids"]
        for token in self._texts - {self.tokenizer.unk_token}:
            if BREAK.join(token) in text:  # a unigram model may have it as an ordinary piece too
                same = ids.count(self.tokenizer.convert_tokens_to_ids(token)) <= text.count(token)
                require(same, f"the text holds the control token {token}, which this tokenizer cannot spell out")
        return ids
