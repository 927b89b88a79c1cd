"""Render a chat template, and refuse messages that it would drop.

A template renders only whole conversations, and may rewrite earlier turns. So we append a marker string to one message
and search for it in the rendered text. Markers also show whether the template has dropped a message.
"""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from common.chat.control import ControlTokens
from common.chat.messages import json_object, text_of
from common.chat.reasoning import THINK, thinking_of
from common.episodes import Message
from common.errors import UserError, brief, require

Conversation = list[Message]
Form = Callable[[Conversation], Conversation]  # converts tool calls to the format that a template expects
Options = dict[str, Any]  # a template's variables, `tools` among them
MARK = "PLAINRL0MARK"
WORD = "plainrl0word"  # a placeholder for a text or a name, which we search for in the rendered text
QUESTION = {"role": "user", "content": "."}
SAMPLE: Conversation = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]


def stop_clock(template: str, now: datetime) -> str:
    """Replace the template's calls for the current time with their results at `now`."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(now.strftime(call[2])), template)


def _change_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """`change` gives new values for each call's name or arguments."""
    calls = [
        call | {"function": call["function"] | change(call["function"])} if "function" in call else call | change(call)
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _marked(message: Message, mark: str = MARK) -> Message:
    """The message with the marker appended to its tool calls' names, or else to its text."""
    content = message["content"]
    if message.get("tool_calls"):
        return _change_calls(message, lambda function: {"name": function["name"] + mark})
    if isinstance(content, list) and content and content[-1].get("type") == "text":
        return message | {"content": [*content[:-1], content[-1] | {"text": content[-1].get("text", "") + mark}]}
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": mark}]}
    return message | {"content": content + mark}


def _with_ids(messages: Conversation) -> Conversation:
    """Add ids to tool calls and results, since some templates need them. Results are matched to calls in order."""
    result: Conversation = []
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [{"id": f"c{number:04d}n{i:03d}"} | call for i, call in enumerate(calls)]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0)} | message
        result.append(message)
    return result


def _arguments_as_object(function: dict[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments, which are a JSON string in OpenAI's format."""
    require(isinstance(function.get("name"), str), f"a tool call needs a name, and {brief(function, 80)} has none")
    arguments = function.get("arguments") or {}
    return {"arguments": json_object(arguments, "a tool call's arguments")}


def _arguments_as_text(messages: Conversation) -> Conversation:
    return [_change_calls(m, lambda f: {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}) for m in messages]


def _no_content_beside_calls(messages: Conversation) -> Conversation:
    return [m | {"content": m["content"] or None} if m.get("tool_calls") else m for m in _arguments_as_text(messages)]


def _calls_for_results(messages: Conversation) -> Conversation:
    """Add a dummy tool call to a completion that has none, if an environment answered it with a `tool` message."""
    result = list(messages)
    for i, reply in enumerate(messages):
        if reply["role"] != "assistant" or reply.get("tool_calls"):
            continue
        results = []
        for message in messages[i + 1 :]:
            if message["role"] != "tool":
                break
            results.append({"type": "function", "function": {"name": message.get("name", "tool"), "arguments": {}}})
        if results:
            result[i] = {"role": "assistant", "content": "", "tool_calls": results}
    return _with_ids(result)


# Templates expect tool calls in different formats. We use the first format in which no message is dropped.
FORMS: list[Form] = [list, _arguments_as_text, _no_content_beside_calls, _calls_for_results]


class Template:
    def __init__(self, tokenizer: Any, name: str, source: str, with_tools: str, parts: bool) -> None:
        """`with_tools` is the template for prompts with tools. With `parts`, a message's content is a list."""
        self.tokenizer, self.name, self.parts = tokenizer, f"the chat template of {name}", parts
        self.source, self.with_tools = source, with_tools
        self.thinking = thinking_of(source)
        self._forms: dict[Any, Form] = {}
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"tools", "documents"}
        try:
            sample = self.write([self.content(message) for message in SAMPLE], {}, "add_generation_prompt")
        except UserError:
            sample = ""
        self.control = ControlTokens(tokenizer, source + with_tools, sample)

    def content(self, message: Message) -> Message:
        content = message.get("content")
        parts = content if isinstance(content, list) else [{"type": "text", "text": text_of(message)}]
        return message | {"content": parts if self.parts else text_of(message)}

    def prepare(self, messages: Sequence[Message]) -> Conversation:
        messages = [_change_calls(self.content(message), _arguments_as_object) for message in messages]
        return _with_ids([self.control.escape(message, result=message["role"] == "tool") for message in messages])

    def write(self, messages: Conversation, options: Options, mode: str = "") -> str:
        if options:
            taken = options.keys() & {*self._reserved, "messages"}
            require(not taken, f"chat_template_kwargs cannot set {', '.join(sorted(taken))}")
            options = self.control.escape(options)
        source = self.with_tools if options.get("tools") else self.source
        options = options | ({mode: True} if mode else {})
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except (TemplateError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{self.name} refused the messages: {brief(error)}") from None

    def _form(self, messages: Conversation, options: Options, mode: str, first: int = 0) -> Form:
        """The tool call format that keeps all messages from index `first` on. It is cached by their roles."""
        shape = tuple((m["role"], bool(text_of(m)), len(m.get("tool_calls") or ())) for m in messages)
        key = shape, tuple(options), mode, first
        if key in self._forms:
            return self._forms[key]
        problems = []
        for form in FORMS if first else FORMS[:-1]:
            marks = {i: f"{MARK}{i}X" for i, (_, *filled) in enumerate(shape) if i >= first and any(filled)}
            try:
                text = self.write([_marked(m, marks.get(i, "")) for i, m in enumerate(form(messages))], options, mode)
                for i, mark in marks.items():
                    role, _, calls = shape[i]
                    what = "the tool calls of an assistant message" if calls else f"a {role} message"
                    require(text.count(mark) >= max(calls, 1), f"{self.name} would drop {what}")
            except UserError as problem:
                problems.append(problem)
            else:
                return self._forms.setdefault(key, form)
        raise problems[0]

    def render(self, messages: Sequence[Message], options: Options, open_reply: bool = True) -> str:
        """The prompt's text. If the last message is the assistant's, it is a prefill that the model continues."""
        prepared, last = self.prepare(messages), messages[-1]
        prefilled = open_reply and last["role"] == "assistant"
        if prefilled and len(prepared) > 1 and THINK.state(text_of(last)) == "open":  # the template would add a thought
            opening = self.from_mark(prepared[:-1], [], options, "add_generation_prompt")[1]
            whole = self.render(messages[:-1], options)
            return whole.removesuffix(opening) + THINK.before(opening) + text_of(prepared[-1])
        mode = "continue_final_message" if prefilled else "add_generation_prompt" if open_reply else ""
        form = self._form(prepared, options, "" if prefilled else mode)
        return self.write(form(prepared), options, mode)

    def from_mark(
        self, past: Conversation, new: Conversation, options: Options, mode: str = ""
    ) -> tuple[Conversation, str]:
        """The conversation with a marker in the last message of `past`, and the rendered text after the marker."""
        messages = _with_ids(past + new)
        messages = self._form(messages, options, mode, len(past) if new else len(past) - 1)(messages)
        messages[len(past) - 1] = _marked(messages[len(past) - 1])
        _, found, after = self.write(messages, options, mode).partition(MARK)
        require(found, f"{self.name} would drop a {past[-1]['role']} message")
        return messages, after.replace(MARK, "")

    def end_of_turn(self) -> str:
        """What the template writes after the text of a plain completion."""
        question, answer = self.prepare([QUESTION, {"role": "assistant", "content": WORD}])
        return self.from_mark([question], [answer], {})[1].rpartition(WORD)[2]
