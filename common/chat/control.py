"""Tokenize a control token such as <|im_end|> as plain text, if it occurs in a data row or a tool's result.

`escape` inserts BREAK, a Unicode noncharacter, between the token's characters. The chat template keeps it. A copy of
the tokenizer first matches the real control tokens, then deletes each BREAK, and then tokenizes the rest.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, normalizers

from common.errors import require

BREAK = "\ufdd0"
# These tags cannot begin or end a turn. They are never escaped, and rewards see them.
TAGS = re.compile(r"</?(think|thinking|reasoning|answer)>")


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str, sample_text: str) -> None:
        """Not all control tokens are marked special. So we also look in `sample_text`, a rendered conversation."""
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
        """Escape the strings in a JSON-like value. Set `result` if the value is a tool's result."""
        if isinstance(value, dict):
            return {self.escape(key, result): self.escape(item, result) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, result) for item in value]
        if not isinstance(value, str):
            return value
        return (self._in_results if result else self.any).sub(lambda token: BREAK.join(token[0]), value)

    @cached_property
    def speller(self) -> Any:
        """A copy of the tokenizer for escaped text. Its normalizer deletes each BREAK."""
        speller = copy.deepcopy(self.tokenizer)
        backend = getattr(speller, "backend_tokenizer", None)
        require(backend, "the text has a control token, which this tokenizer cannot encode as plain text")
        assert backend is not None
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and token.content in self._texts:  # it would match again once BREAK is deleted
                flags = {name: getattr(token, name) for name in ("special", "lstrip", "rstrip")}
                backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        return speller

    def spell(self, text: str) -> list[int]:
        ids = self.speller(text, add_special_tokens=False, verbose=False)["input_ids"]
        for token in self._texts - {self.tokenizer.unk_token}:
            if BREAK.join(token) in text:  # a unigram tokenizer may also have it as an ordinary piece
                same = ids.count(self.tokenizer.convert_tokens_to_ids(token)) <= text.count(token)
                require(same, f"this tokenizer cannot encode the control token {token} as plain text")
        return ids
