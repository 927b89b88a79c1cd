"""Ask a script what it would run with some flags, without running it."""

import importlib.util
import sys
from dataclasses import dataclass, fields
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any
from unittest.mock import patch

from benchmark.lib.files import Row
from benchmark.lib.processes import as_main, fork
from common import Run
from common.errors import UserError, require
from common.run.code import digest, local_modules

FOUR = ("grpo.py", "rloo.py", "ppo.py", "gpo.py")


@dataclass
class Description(BaseException):
    """It is raised to leave the script, as soon as that has made its `Run`."""

    flags: Row
    versions: dict[str, str]  # as in config.json, with the hash of the script
    skips: bool  # whether SKIP_ZERO_ADVANTAGE is set


def find(script: str) -> str:
    """A file, or one of the four scripts wherever it is installed."""
    if not Path(script).is_file() and script in FOUR:
        spec = importlib.util.find_spec(script.removesuffix(".py"))
        script = spec.origin if spec and spec.origin else script
    require(Path(script).is_file() and script.endswith(".py"), f"{script} is not a Python file.")
    return script


def skippers(script_file: str) -> list[dict[str, Any]]:
    """The globals in which SKIP_ZERO_ADVANTAGE is true: of the launched file, and of the script that it imports."""
    scopes = [vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    ours = [scope for scope in scopes if scope.get("__name__") == "__main__" or scope.get("__file__") == script_file]
    return [scope for scope in ours if scope.get("SKIP_ZERO_ADVANTAGE")]


def _describe(words: list[str]) -> tuple[Any, ...] | None:
    start = Run.__init__

    def stop(run: Run, script_file: str, args: Any, **options: Any) -> None:
        start(run, script_file, args, **options)
        config, skips = run.record.config, bool(skippers(script_file))
        versions = config["versions"] | {"script": digest(run.record.script_text)}
        raise Description({flag.name: config[flag.name] for flag in fields(args)}, versions, skips)

    try:
        with patch.object(Run, "__init__", stop):
            as_main(words)
    except Description as found:
        return found.flags, found.versions, found.skips
    return None


def describe(script: str, words: list[str]) -> Description:
    ended = fork(partial(_describe, [script, *words]))
    if not ended.value:
        cause = (ended.stdout + ended.stderr).strip()[-2000:] or "It made no `Run`, as the four scripts do."
        raise UserError(f"{script} does not start with these flags:\n{cause}")
    return Description(*ended.value)


def own_files(script: str) -> list[str]:
    """The script, and the modules beside or below it that it imports, under the names that Python gives them."""
    path = Path(script).resolve()
    return [script, *(str(file) for name, file in local_modules(path).items() if file == path.parent / name)]


def own_lines(script: str) -> dict[int, str]:
    """The lines that have code, by their numbers, without those of the script that this one was copied from."""
    text = Path(script).read_bytes()
    lines, codes, has_code = text.splitlines(), [compile(text, script, "exec")], set()
    for code in codes:
        has_code |= {number for *_, number in code.co_lines()}
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    parents = [Path(find(name)).read_bytes().splitlines() for name in FOUR]
    closest = max((SequenceMatcher(None, parent, lines) for parent in parents), key=SequenceMatcher.ratio)
    copied = {i for _, start, size in closest.get_matching_blocks() for i in range(start + 1, start + size + 1)}
    return {i: line.decode(errors="replace") for i, line in enumerate(lines, 1) if i in has_code - copied}
