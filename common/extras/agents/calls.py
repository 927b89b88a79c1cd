"""Parse the tool calls in a completion. They are never passed to `eval`. A call that does not parse is plain text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from common.chat.messages import is_shallow
from common.chat.reasoning import THINK
from common.chat.template import QUESTION, WORD
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Message
from common.errors import UserError, require
from common.extras.turns import between, reply, stop_pattern

Call = dict[str, Any]
Schemas = list[dict[str, Any]]
FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # chat templates write Python's names
MAX_DEPTH = 32


def _parameters(schemas: Schemas) -> dict[str, dict[str, Any]]:
    """For each tool's name, the schemas of its parameters."""
    functions = [schema.get("function", schema) for schema in schemas]
    return {function["name"]: function.get("parameters", {}).get("properties", {}) for function in functions}


def _json(match: re.Match[str], _: Schemas) -> tuple[Any, Any]:
    return match["name"], match["body"].strip() or {}


def _named_json(match: re.Match[str], schemas: Schemas) -> tuple[Any, Any]:
    call = {key: value for key, value in dict(json.loads(match["body"])).items() if value is not None}
    if len(call) == 1 and call["name"] in _parameters(schemas):  # other JSON may have a "name" too
        return call["name"], {}
    return call["name"], call.get("arguments", call.get("parameters"))


def _gemma(match: re.Match[str], _: Schemas) -> tuple[Any, Any]:
    """Gemma writes JSON with unquoted keys, and with a special token instead of each quote."""
    pieces = match["body"].split('<|"|>')
    pieces[0::2] = [re.sub(r"([{,]\s*)([^\s{}\[\],:]+)\s*:", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[0::2] = [re.sub(r"(?<=[:,\[])None\b", "null", piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return match["name"], "".join(pieces)


def _xml(match: re.Match[str], schemas: Schemas) -> tuple[Any, Any]:
    """Values have no quotes. Each is parsed as JSON, unless that fails or the parameter's type is string."""
    parameters = _parameters(schemas).get(match["name"], {})
    arguments = dict(re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", match["body"], re.S))
    for name, text in arguments.items():
        schema = parameters.get(name, {})
        with suppress(ValueError):
            value = json.loads(FROM_PYTHON.get(text, text))
            if "string" not in schema.get("type", "") or (value is None and schema.get("nullable")):
                arguments[name] = value
    return match["name"], arguments


class Syntax(NamedTuple):
    pattern: str
    read: Callable[[re.Match[str], Schemas], tuple[Any, Any]]  # the name, and the arguments as a dict or JSON text

    def __call__(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """The calls, and the text without them."""
        calls = []

        def take(match: re.Match[str]) -> str:
            try:
                name, arguments = self.read(match, schemas)
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            except (ValueError, TypeError, KeyError, RecursionError):
                return match[0]
            if not (isinstance(name, str) and isinstance(arguments, dict) and is_shallow(arguments, MAX_DEPTH)):
                return match[0]
            calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
            return ""

        rest = re.sub(self.pattern, take, text, flags=re.S)
        return calls, rest.rstrip() if calls else text


# A model uses the first syntax that can parse a call written by its own chat template.
SYNTAXES = {
    "Qwen2.5, Qwen3, Hermes": Syntax(r"<tool_call>(?P<body>.*?)</tool_call>", _named_json),
    "Qwen3.5, Qwen3-Coder, Nemotron": Syntax(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?P<body>.*?)</function>\s*</tool_call>", _xml
    ),
    "Llama 3.1 and later": Syntax(r"\A\s*(<\|python_tag\|>)?(?P<body>\{.*\})\s*\Z", _named_json),
    "Gemma 4": Syntax(r"<\|tool_call>call:(?P<name>[^{\s]+)(?P<body>\{.*?\})<tool_call\|>", _gemma),
    "gpt-oss": Syntax(
        r"(<\|start\|>assistant)?(<\|channel\|>commentary)? to=functions\.(?P<name>[\w.-]+)"
        r"(<\|channel\|>commentary)? ?(<\|constrain\|>)?(json)?<\|message\|>(?P<body>.*)",
        _json,
    ),
    "Mistral": Syntax(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)", _json),
}


def enable_calls(tokenizer: Tokenizer, schemas: Schemas) -> Syntax:
    """Find the model's syntax by rendering a sample call and parsing it. The end of a call becomes a stop token."""
    template, name = tokenizer.template, tokenizer.source.name
    if not template:
        raise UserError(f"Tools need a chat template, and {name} is run without one.")
    properties = {"n": {"type": "integer", "description": "."}, "s": {"type": "string", "description": "."}}
    function = {"name": WORD, "description": ".", "parameters": {"type": "object", "properties": properties}}
    options = tokenizer.template_options | {"tools": [*schemas, {"type": "function", "function": function}]}
    calls = [{"type": "function", "function": {"name": WORD, "arguments": {"n": 1, "s": "a b"}}}]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    result = {"role": "tool", "name": WORD, "content": "."}
    try:
        require(WORD in template.render([QUESTION], options), f"{template.name} does not render tools")
        written = reply(template, [QUESTION], message, options)
        tokenizer.stop_at(written.rpartition(WORD)[2], last=True)
        between(template, [QUESTION, message], [result], options, stop_pattern(tokenizer))
    except UserError as error:
        raise UserError(f"{name} cannot use tools: {error}.") from None
    text = stop_pattern(tokenizer).split(written)[0]
    text = text if template.thinking.header else template.thinking.split(text)[1]
    fitting = [syntax for syntax in SYNTAXES.values() if syntax(text, options["tools"])[0] == calls]
    known = "; ".join(SYNTAXES)
    require(fitting, f"{name} cannot use tools: its tool call format is not supported. Supported: {known}.")
    return fitting[0]


def read_turn(tokenizer: Tokenizer, episode: Episode, syntax: Syntax | None) -> Message:
    """The turn just sampled, with its tool calls. A model with channels has its calls read even without tools."""
    message, template = tokenizer.read_turn(episode), tokenizer.template
    if not template or not (syntax or template.thinking.header):
        return message
    text, _, answer = tokenizer.split_turn(episode)
    header = template.thinking.header
    # A call inside a thought does not count. With channels, a call has a channel of its own.
    calls, rest = (syntax or SYNTAXES["gpt-oss"])(text if header else answer, episode.prompt.options.get("tools") or [])
    if not calls:
        return message
    if template.thinking is THINK:
        rest = text.removesuffix(answer) + rest
    elif header:
        rest = answer if header in text else ""
    return message | {"content": template.control.special.sub("", rest), "tool_calls": calls}
