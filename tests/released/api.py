"""Describe a module's public names. To pin a release, run this from its root: `python api.py > api.json`."""

import ast
import importlib
import inspect
import json
import sys
from functools import cached_property
from pathlib import Path


def arguments(function):
    """As `name`, with `*` after those that go only by name, and `=DEFAULT` after optional ones."""
    words = []
    for p in inspect.signature(function).parameters.values():
        mark = {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "...", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        plain = isinstance(p.default, int | float | str | tuple | None)
        words.append(p.name + mark + ("" if p.default is p.empty else f"={p.default!r}" if plain else "=?"))
    return words


def _callable(value):
    value = getattr(value, "fn", value)  # a Triton kernel
    return callable(value) and not isinstance(value, property | cached_property) and not hasattr(value, "__origin__")


def describe(value):
    """A function's or class's arguments, and None for anything else."""
    if not _callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return arguments(getattr(value, "fn", value))


def _defined(body):
    for node in body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [n.id for target in targets if target for n in ast.walk(target) if isinstance(n, ast.Name)]
        for name in [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else names:
            if not name.startswith("_") or name == "__call__":
                yield name, node


def public_names(path):
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    for name, node in _defined(ast.parse(path.read_text()).body):
        value = getattr(module, name)
        if name != "T":
            yield f"{module.__name__}:{name}", describe(value) if hasattr(node, "name") else None
        for member, inner in _defined(node.body) if isinstance(node, ast.ClassDef) else ():
            if isinstance(inner, ast.FunctionDef):
                yield f"{module.__name__}:{name}.{member}", describe(getattr(value, member))


if __name__ == "__main__":
    sys.path.insert(0, ".")
    paths = sorted([*Path().glob("*.py"), *Path("common").glob("[!_]*.py")])
    lines = [f"{json.dumps(name)}: {json.dumps(words)}" for path in paths for name, words in public_names(path)]
    print("{\n" + ",\n".join(lines) + "\n}")
