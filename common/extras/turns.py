"""What a chat template writes for one completion, and between two. agents/ and offline/ share it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from common.chat.control import any_of
from common.chat.messages import conversation_of, text_of
from common.chat.reasoning import THINK, thought_of, with_thought
from common.chat.template import MARK, WORD, Options, Template
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Message
from common.errors import require

ONE_THOUGHT = re.compile(r"\s*(<think>)?((?!</?think>).)*</think>(?!.*</?think>)", re.S)  # and nothing before it


def stop_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    return any_of(filter(None, (tokenizer.decode([i], special=True) for i in tokenizer.stop_ids)))


class _Turn:
    """The place of a completion after some messages."""

    def __init__(self, template: Template, context: Sequence[Message], options: Options) -> None:
        self.template, self.past, self.options = template, template.prepare(context), options
        self.opening = template.from_mark(self.past, [], options, "add_generation_prompt")[1]
        # Whether the generation prompt leaves a thought "open", or has a "closed" one. Otherwise it is empty.
        self.state = "" if template.thinking.header else template.thinking.state(self.opening)
        self.thinks = template.thinking.close in template.source or bool(self.state)

    def written(self, message: Message) -> str:
        """All that the template writes for the message, from the end of the one before."""
        return self.template.from_mark(self.past, [message], self.options)[1]

    def text(self, message: Message, thought: str) -> str:
        """As a rule, the written message starts with the generation prompt, and the model generates the rest."""
        name, thinking = self.template.name, self.template.thinking
        off = "the completion has reasoning, but the prompt turns it off. Turn it on in --chat-template-kwargs"
        require(not (thought and self.state == "closed"), off)
        if message.get("tool_calls") and (beside := text_of(message).strip()):
            require(beside in self.written(message), f"{name} would drop the text beside a tool call")
        whole = self.written(with_thought(message, thought))
        shown = not thought or WORD in self.written(with_thought(message, WORD))
        rest = whole.removeprefix(self.opening)
        if shown and whole.startswith(self.opening) and (self.state != "open" or thinking.close in rest):
            return rest
        require(shown or (self.thinks and not thinking.header), f"{name} would drop the reply's reasoning")
        return self._with_own_thought(message, thought)

    def _with_own_thought(self, message: Message, thought: str) -> str:
        """The exception: the two differ in their thought. So we write the thought, and the template the answer."""
        thinking, whole = self.template.thinking, self.written(with_thought(message, ""))
        start, name = thinking.before(self.opening), self.template.name
        require(self.thinks and whole.startswith(start), f"{name} writes completions without its generation prompt")
        _, closed, answer = whole[len(start) :].rpartition(thinking.close)
        if self.state == "closed":
            return answer.lstrip("\n")
        # If the prompt opened a thought and the completion has none, it is closed at once.
        gap = "\n\n" if thinking is THINK and not closed else ""
        opening = "" if self.state else thinking.open + "\n"
        return opening + (thought + "\n" if thought else "") + thinking.close + gap + answer


def reply(template: Template, context: Sequence[Message], message: Message, options: Options) -> str:
    """The text that the model must generate for `message` after `context`. Text may follow its stop token."""
    turn, message = _Turn(template, context, options), template.prepare([*context, message])[-1]
    thought, text = thought_of(message), text_of(message)
    if thought or not (turn.thinks and template.thinking is THINK and THINK.state(text)):
        return turn.text(message, thought)

    # The thought is typed in the message's text.
    thought, answer = THINK.split(text)
    if THINK.state(text) == "open":  # the completion was truncated
        return thought if turn.state == "open" else text
    if ONE_THOUGHT.match(text) or turn.state == "closed":
        return turn.text(template.content(message | {"content": answer}), thought)
    # It has several, and the template would keep only the last one.
    require(not message.get("tool_calls"), f"{template.name} would drop a completion's text before its last thought")
    if turn.state == "open":
        text = text.lstrip().removeprefix(THINK.open).lstrip("\n")
    return text + ending(template, context, options)


def ending(template: Template, context: Sequence[Message], options: Options) -> str:
    """What the template writes after the text of a plain completion."""
    return reply(template, context, {"role": "assistant", "content": WORD}, options).partition(WORD)[2]


class Between(NamedTuple):
    """What a template writes from the end of a completion's text to the start of the next completion."""

    lead: str  # the text before the token that ends the completion
    end: str  # that token
    rest: str
    replaceable: bool  # whether any stop token can replace `end`


def between(
    template: Template, past: Sequence[Message], new: Sequence[Message], options: Options, stops: re.Pattern[str]
) -> Between:
    """The text between the last completion in `past` and the next one. `stops` matches the stop tokens."""
    # Drop thoughts, and the text beside tool calls: some templates write that text after the tool's result.
    past = [with_thought(m, "") | ({"content": ""} if m.get("tool_calls") else {}) for m in past]
    both = template.prepare([*past, *new])
    marked, piece = template.from_mark(both[: len(past)], both[len(past) :], options, "add_generation_prompt")
    as_last = template.write(marked[: len(past)], options).partition(MARK)[2].replace(MARK, "")
    stop, has_calls = stops.search(as_last), marked[len(past) - 1].get("tool_calls")
    lead = as_last[: stop.start()] if stop else as_last
    if not piece.startswith(lead):
        require(not has_calls, f"{template.name} rewrites a call once it has a result")
        lead = ""
    found = template.control.any.match(piece, len(lead))
    end = found[0] if found else ""
    if has_calls:
        return Between("", end, piece[len(lead + end) :], False)
    replaceable = stop is not None and (not lead or end == stop[0])
    return Between(lead, end, piece[len(lead + end) :], replaceable)


def between_turns(tokenizer: Tokenizer, episode: Episode, messages: list[Message]) -> list[int]:
    """The token ids between the episode's last completion and the next one. They include `messages`."""
    if not tokenizer.template:
        return tokenizer.encode("".join(f"\n{text_of(message)}" for message in messages))
    past = conversation_of(episode)
    if past[-1]["role"] != "assistant":
        past = [*past, {"role": "assistant", "content": tokenizer.decode(episode.ids[episode.turn_start :])}]
    piece = between(tokenizer.template, past, messages, episode.prompt.options, stop_pattern(tokenizer))
    if episode.ids[-1] not in tokenizer.stop_ids:  # a stop string or an undeclared end token ended the completion
        return tokenizer.encode(piece.lead + piece.end + piece.rest)
    # The completion already ends with a stop token, and sampled ids are never changed.
    ids = tokenizer.encode(piece.end + piece.rest)
    return ids[1:] if piece.end and (piece.replaceable or ids[0] == episode.ids[-1]) else ids
