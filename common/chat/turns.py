"""The tokens of a turn: a sampled reply as a message, a stored one as ids, and the ids between two replies."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from common.chat.calls import SYNTAXES, Schemas
from common.chat.messages import as_messages, joined, text_of, with_system
from common.chat.reasoning import THINK, thought_of, with_thought
from common.chat.template import WORD
from common.episodes import Episode, Message, Prompt
from common.errors import UserError, require

if TYPE_CHECKING:
    from common.chat.tokenizer import Tokenizer


def _conversation(episode: Episode) -> list[Message]:
    return joined(with_system(as_messages(episode.prompt.content), episode.prompt.system), episode.turns)


def _stop_pattern(tokenizer: "Tokenizer") -> re.Pattern[str]:
    words = filter(None, (tokenizer.decode([i], special=True) for i in tokenizer.stop_ids))
    return re.compile("|".join(map(re.escape, words)) or "(?!)")


def _cut(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=len(text))]


def read(tokenizer: "Tokenizer", episode: Episode, ids: Sequence[int]) -> Message:
    """A thought between <think> tags stays in the content. Any other family's goes to fields of its own."""
    message = {"role": "assistant", "content": _cut(tokenizer.decode(ids), tokenizer.stop)}
    template = tokenizer.template
    if not template or (template.thinking is THINK and not tokenizer.calls):
        return message
    thinking, text = template.thinking, _cut(tokenizer.decode(ids, special=True), tokenizer.stop)
    before = [*episode.prompt.ids[-16:], *episode.ids[: episode.turn_start]][-16:]
    opened = tokenizer.decode(before, special=True).rstrip().endswith(thinking.open)
    whole = thinking.open * opened + text
    thought, answer = thinking.split(whole)
    # A call that is only thought of is none. With channels, a call has one of its own.
    spoken = text if thinking.header else answer
    reader = tokenizer.calls or (SYNTAXES["gpt-oss"] if thinking.header else None)
    calls, rest = reader(spoken, episode.prompt.options.get("tools") or []) if reader else ([], spoken)
    if thinking is THINK:
        content = template.control.special.sub("", text.removesuffix(answer) + rest)
        return message | {"content": content, "tool_calls": calls} if calls else message
    if thinking.header:
        outside = thinking.header not in text and (calls or template.control.special.search(text))
        rest = "" if outside else answer
    message = with_thought(message | {"content": template.control.special.sub("", rest)}, thought)
    return message | {"tool_calls": calls} if calls else message


def write(tokenizer: "Tokenizer", episode: Episode, message: Message, finished: bool) -> list[int]:
    template, context, stops = tokenizer.template, _conversation(episode), tokenizer.stop_ids
    plain = not (message.get("tool_calls") or thought_of(message))
    if not template:
        require(plain, "a reply with tool calls or a field for its reasoning needs a chat template")
        return tokenizer.encode(text_of(message)) + stops[:1] * finished
    options = episode.prompt.options
    if context[-1]["role"] == "assistant" and not episode.turns:
        require(plain, "a reply that the prompt has begun can go on only with text")
        ending = template.reply(context[:-1], {"role": "assistant", "content": WORD}, options).partition(WORD)[2]
        text = template.control.escape(text_of(message)) + ending
    else:
        text = template.reply(context, message, options)
    # After a token of the template's own, so that the tokenizer does not treat it as the start of a text.
    lead = tokenizer.decode(stops[:1], special=True)
    ids = tokenizer.encode(lead + text)
    ids = ids[1:] if lead and ids[:1] == stops[:1] and text[:1].strip() else tokenizer.encode(text)
    end = next((i for i, token in enumerate(ids) if token in stops), len(ids))
    if not finished:
        while end and not tokenizer.decode(ids[end - 1 : end]) and end < len(ids):
            end -= 1
        return ids[:end]
    if end < len(ids):
        return ids[: end + 1]
    # In GLM, a reply ends with the token that begins the next message.
    following = {"role": "tool" if message.get("tool_calls") else "user", "content": "."}
    after = tokenizer.encode(template.between([*context, message], [following], options, _stop_pattern(tokenizer)).end)
    if after and after[0] in stops:
        return ids + after[:1]
    if message.get("tool_calls") and not tokenizer.decode(ids[-1:]):  # the config does not declare the end of a call
        stops.append(ids[-1])
        return ids
    return ids + stops[:1]


def between(tokenizer: "Tokenizer", episode: Episode, messages: list[Message]) -> list[int]:
    if not tokenizer.template:
        return tokenizer.encode("".join(f"\n{text_of(message)}" for message in messages))
    talk = _conversation(episode)
    if talk[-1]["role"] != "assistant":
        talk = [*talk, {"role": "assistant", "content": tokenizer.decode(episode.ids[episode.turn_start :])}]
    piece = tokenizer.template.between(talk, messages, episode.prompt.options, _stop_pattern(tokenizer))
    if episode.ids[-1] not in tokenizer.stop_ids:  # a stop string ended it
        return tokenizer.encode(piece.lead + piece.end + piece.rest)
    # The reply has its own end, and sampled ids stay as they are.
    ids = tokenizer.encode(piece.end + piece.rest)
    return ids[1:] if piece.end and (piece.replaceable or ids[0] == episode.ids[-1]) else ids


def enable_calls(tokenizer: "Tokenizer", schemas: Schemas, options: dict[str, Any]) -> None:
    """Find the syntax of the model's calls, by having its template write one and its result. Or refuse."""
    template, name = tokenizer.template, tokenizer.source.name
    require(template, f"Tools need a chat template, and {name} is run without one.")
    assert template
    properties = {"n": {"type": "integer", "description": "."}, "s": {"type": "string", "description": "."}}
    function = {"name": WORD, "description": ".", "parameters": {"type": "object", "properties": properties}}
    options = options | {"tools": [*schemas, {"type": "function", "function": function}]}
    calls = [{"type": "function", "function": {"name": WORD, "arguments": {"n": 1, "s": "a b"}}}]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    episode = Episode(Prompt((), "?", options=options))
    try:
        require(WORD in template.render(_conversation(episode), options), f"{template.name} does not show them")
        tokenizer.stop_at_end_of(message, options, last=True)
        text = _stop_pattern(tokenizer).split(template.reply(_conversation(episode), message, options))[0]
        template.between(
            [*_conversation(episode), message],
            [{"role": "tool", "name": WORD, "content": "."}],
            options,
            _stop_pattern(tokenizer),
        )
    except UserError as error:
        raise UserError(f"{name} cannot use tools: {error}.") from None
    text = text if template.thinking.header else template.thinking.split(text)[1]
    fitting = [syntax for syntax in SYNTAXES.values() if syntax(text, options["tools"])[0] == calls]
    known = "; ".join(SYNTAXES)
    require(fitting, f"{name} cannot use tools: it writes calls in none of the known ways ({known}).")
    tokenizer.calls = fitting[0]
