"""Multi-turn episodes: tools answer the policy's calls, and a user's function its other turns."""

import copy
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from common.chat.messages import as_content, as_messages
from common.chat.tokenizer import Tokenizer
from common.chat.tools import Tools, environment_class
from common.chat.user_code import call_all, load_function
from common.episodes import Episode
from common.errors import located, require

MAX_ANSWER_CHARS = 2**20


class Environment:
    """`spec` names a class, or `function(messages, row)`, which returns the next messages or None."""

    def __init__(
        self,
        spec: str | None,
        tokenizer: Tokenizer,
        max_turns: int,
        max_new_tokens: int,
        tools: Sequence[str] = (),
        eval_tokens: int = 0,
    ) -> None:
        kind = environment_class(spec)
        flag = "--env" if spec else "--tools"
        require(tokenizer.source.kind != "encoder-decoder", f"{flag} does not work with an encoder-decoder model.")
        self.name = f"The environment {spec}" if spec else "A tool"
        self.function: Any = load_function(spec) if spec and not kind else None
        self.tools = Tools(tools, kind)
        self.tokenizer, self.max_turns, self.max_new_tokens = tokenizer, max_turns, max_new_tokens
        self.eval_tokens = eval_tokens or max_new_tokens

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Add the answer to each finished turn. Returns the episodes that go on."""
        waiting = [
            e for e in episodes if e.finished and sum(m["role"] == "assistant" for m in e.turns) < self.max_turns
        ]
        calling = [e for e in waiting if self.tools.schemas and e.turns[-1].get("tool_calls")]
        answers = dict(zip(map(id, calling), self.tools.run(calling), strict=True))
        if self.function:
            talking = [e for e in waiting if id(e) not in answers]
            inputs = [copy.deepcopy((as_messages(e.prompt.content) + e.turns, e.prompt.columns)) for e in talking]
            results = call_all([(self.name, partial(self.function, *x)) for x in inputs])
            answers |= zip(map(id, talking), results, strict=True)
        return [e for e in waiting if answers.get(id(e)) is not None and self._extend(e, answers[id(e)])]

    def has_room(self, episode: Episode, more: int) -> bool:
        """For `more` tokens and a whole turn."""
        turn = self.eval_tokens if episode.prompt.held_out else self.max_new_tokens
        return len(episode.sequence) + more + turn <= self.tokenizer.source.context

    def _extend(self, episode: Episode, result: Any) -> bool:
        """Whether there was room for the answer and another turn."""
        with located(f"{self.name} returned something wrong"):
            messages = as_messages(as_content([result] if isinstance(result, dict) else result))
            valid = messages and all(m["role"] != "assistant" and isinstance(m["content"], str) for m in messages)
            require(valid, "return None, or text messages that are not the assistant's")
        text = "".join(message["content"] for message in messages)
        if len(text) > MAX_ANSWER_CHARS and not self.function:  # like any result that does not fit, but quickly
            episode.finished = False
            return False
        with located(f"{self.name} gave an answer that the model cannot be shown"):
            require(
                len(text) <= MAX_ANSWER_CHARS, f"it has {len(text):,} characters, and at most {MAX_ANSWER_CHARS:,} fit"
            )
            require(
                not re.search("[\ud800-\udfff]", text), "it holds half of a surrogate pair, which is not a character"
            )
            ids = self.tokenizer.between_turns(episode, messages)
        episode.finished = False
        if not self.has_room(episode, len(ids)):
            return False
        episode.extend(ids, chosen=False)
        episode.turns += messages
        episode.turn_start = len(episode.ids)
        return True
