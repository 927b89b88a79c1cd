"""How each model family separates a completion's reasoning (its "thought") from its answer."""

import re
from typing import NamedTuple

from common.episodes import Message

FIELDS = ("reasoning_content", "thinking", "reasoning")  # each chat template reads one of these fields


class Thinking(NamedTuple):
    open: str
    close: str
    header: str = ""  # precedes the answer, if completions have channels, as in gpt-oss

    def state(self, text: str) -> str:
        """Whether the last thought in the text is "open" or "closed". Empty if it has none."""
        opened, closed = text.rfind(self.open), text.rfind(self.close)
        return "open" if opened > closed else "closed" if closed >= 0 else ""

    def before(self, text: str) -> str:
        return text.partition(self.open)[0].partition(self.close)[0]

    def split(self, text: str) -> tuple[str, str]:
        """The thought and the answer. A thought that never closes has no answer."""
        if self.header and self.header in text:
            thought, _, answer = text.rpartition(self.header)
            answer = answer.partition(self.open)[0]  # a thought may follow
        elif self.state(text) == "closed" and not self.header:
            thought, _, answer = text.rpartition(self.close)
        else:
            thought, answer = (text, "") if self.open in text else ("", text)
        return thought.rpartition(self.open)[2].partition(self.close)[0].strip(), answer.lstrip("\n")


THINK = Thinking("<think>", "</think>")
# Each key is a string that identifies the family in its chat template's source.
FAMILIES = {
    "<|channel|>analysis": Thinking("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
    "to=self": Thinking(" to=self<|message|>", "<|eom|>", " to=user<|message|>"),
    "<|content_thinking|>": Thinking("<|content_thinking|>", "<|end_message|>", "<|content_text|>"),
    "<channel|>": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
}


def thinking_of(template: str) -> Thinking:
    return next((thinking for sign, thinking in FAMILIES.items() if sign in template), THINK)


def after_thought(text: str) -> str:
    """A completion's text without its reasoning. If the reasoning never closes, nothing is left."""
    tagged = re.sub(r"<(/?)(?:thinking|reasoning)>", r"<\1think>", text)
    return THINK.split(tagged)[1] if THINK.state(tagged) else text


def thought_of(message: Message) -> str:
    return next((message[name] for name in FIELDS if isinstance(message.get(name), str) and message[name]), "")


def with_thought(message: Message, thought: str) -> Message:
    rest = {name: value for name, value in message.items() if name not in FIELDS}
    return rest | dict.fromkeys(FIELDS if thought else (), thought)
