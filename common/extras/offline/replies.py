"""Tokenize a stored completion as the policy would have sampled it."""

from common.chat.messages import conversation_of, text_of
from common.chat.reasoning import thought_of
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Message
from common.errors import require
from common.extras.turns import between, ending, reply, stop_pattern


def encode_reply(tokenizer: Tokenizer, message: Message, finished: bool, episode: Episode) -> list[int]:
    """Tokenize a stored completion as the next turn of `episode`. It ends with a stop token, unless truncated."""
    template, context, stops = tokenizer.template, conversation_of(episode), tokenizer.stop_ids
    plain = not (message.get("tool_calls") or thought_of(message))
    for typed in (tokenizer.decode([i], special=True) for i in stops if i in tokenizer.hidden_ids):
        if text_of(message).rstrip().endswith(typed):  # the file was written with this model's end token
            message = message | {"content": text_of(message).rstrip().removesuffix(typed)}
    if not template:
        require(plain, "a completion with tool calls or a field for its reasoning needs a chat template")
        return tokenizer.encode(text_of(message)) + (stops[:1] if finished else [])
    options = episode.prompt.options
    if context[-1]["role"] == "assistant" and not episode.turns:
        require(plain, "a prefilled completion can continue only with text, not tool calls or reasoning")
        text = template.control.escape(text_of(message)) + ending(template, context[:-1], options)
    else:
        text = reply(template, context, message, options)
    # Encode after a special token, so that the tokenizer adds no space as it may at the start of a text.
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
    # In GLM, a completion ends with the token that begins the next message.
    following = {"role": "tool" if message.get("tool_calls") else "user", "content": "."}
    after = tokenizer.encode(between(template, [*context, message], [following], options, stop_pattern(tokenizer)).end)
    if after and after[0] in stops:
        return ids + after[:1]
    if message.get("tool_calls") and not tokenizer.decode(ids[-1:]):  # the config does not declare the end of a call
        return ids
    return ids + stops[:1]
