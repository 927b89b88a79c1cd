"""Read the tool calls in a reply. They are parsed, never evaluated, and one that does not parse is plain text."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Call = dict[str, Any]
Schemas = list[dict[str, Any]]
FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them
MAX_DEPTH = 32


def _json(match: re.Match[str], _: Schemas) -> tuple[Any, Any]:
    return match["name"], json.loads(match["body"])


def _named_json(match: re.Match[str], _: Schemas) -> tuple[Any, Any]:
    call = dict(json.loads(match["body"]))
    return call["name"], call.get("arguments", call.get("parameters"))


def _gemma(match: re.Match[str], _: Schemas) -> tuple[Any, Any]:
    """JSON, but for bare keys and a token in the place of quotes."""
    pieces = match["body"].split('<|"|>')
    pieces[0::2] = [re.sub(r"([{,]\s*)([^\s{}\[\],:]+)\s*:", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[0::2] = [re.sub(r"(?<=[:,\[])None\b", "null", piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return match["name"], json.loads("".join(pieces))


def _xml(match: re.Match[str], schemas: Schemas) -> tuple[Any, Any]:
    """Every value is bare text, so the schema must tell which are JSON."""
    functions = [schema.get("function", schema) for schema in schemas]
    wanted: dict[str, Any] = next((f["parameters"]["properties"] for f in functions if f["name"] == match["name"]), {})
    arguments = {}
    for name, text in re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", match["body"], re.S):
        is_text = "string" in wanted.get(name, {}).get("type", "string")
        arguments[name] = text if is_text else json.loads(FROM_PYTHON.get(text, text))
    return match["name"], arguments


def _shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Deeper arguments would overflow the stack of whatever copies or renders them."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(_shallow(item, depth - 1) for item in items)


class Syntax(NamedTuple):
    pattern: str
    read: Callable[[re.Match[str], Schemas], tuple[Any, Any]]

    def __call__(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """The calls, and the text without them."""
        calls = []

        def take(match: re.Match[str]) -> str:
            try:
                name, arguments = self.read(match, schemas)
            except (ValueError, TypeError, KeyError, RecursionError):
                return match[0]
            if not (isinstance(name, str) and isinstance(arguments, dict) and _shallow(arguments)):
                return match[0]
            calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
            return ""

        rest = re.sub(self.pattern, take, text, flags=re.S)
        return calls, rest.rstrip() if calls else text


# A model's is the first that reads back a call which its template has written.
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
