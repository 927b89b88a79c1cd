"""Parse the command line. Its flags override those of `--config FILE`, which override those of a resumed run.

A run's folder may come from a stranger, so it never starts code. No file can turn on --trust-remote-code.
"""

import json
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import tyro
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from common import ranks
from common.console import say
from common.errors import UserError, brief, require
from common.flags import spelled
from common.models import commits
from common.run.folder import holds_work
from common.run.record import (
    CODE_FLAGS,
    NOT_FLAGS,
    REPEATED,
    Config,
    edited_data,
    is_code,
    seen_from_here,
    specs,
)
from common.run.stored import upgraded

# A shell passes "\n" as two characters. LaTeX's commands stay as they are.
LATEX = "e|eq|eg|i|u|ot|otin|abla|mid|leq|geq|ewline|orm|exists|subseteq|parallel|olimits|onumber"  # after \n
TYPED_ESCAPE = rf"\\[tr](?![a-zA-Z])|\\n(?!(?:{LATEX})(?![a-zA-Z]))"


def _read(path: Path) -> Config:
    try:
        data = path.read_bytes()
        values = tomllib.loads(data.decode("utf-8-sig")) if path.suffix == ".toml" else json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as a .json or .toml file of flags: {brief(error)}.") from None
    require(isinstance(values, dict), f"{path} must contain an object of flags.")
    return {name.lstrip("-").replace("-", "_"): value for name, value in values.items()}


def _flags_of_run(config: Config, folder: Path) -> Config:
    if config.get("steps") == 0 and config.get("dataset") == config.get("eval_dataset"):
        config.pop("dataset", None)  # an evaluation-only run copied it from --eval-dataset
    return {name: value for name, value in seen_from_here(upgraded(config, folder)).items() if name not in NOT_FLAGS}


def _from_config(path: Path, names: set[str]) -> tuple[Config, Config]:
    """The file's flags, and all of it if it is a run's config.json."""
    path = path / "config.json" if path.is_dir() else path
    values, run = _read(path), {}
    if "id" in values and "script" in values:
        if (script := values["script"]) != Path(sys.argv[0]).stem:
            say(f"Warning: {path} is from a run of {script}.py. Only its flags are taken, and not its script.")
        run = dict(values)
        # An upgrade adds flags that a fork of an earlier script does not have.
        values = {name: x for name, x in _flags_of_run(values, path.parent).items() if name in {*names, *run}}
    unknown = ", ".join(map(spelled, sorted(values.keys() - names)))
    require(not unknown, f"--config {path} has {unknown}, which this script does not take.")
    return values, run


def _still_expected(run: Config, args: Any, named: set[str]) -> Config:
    """A run's record, without the fingerprints that the command line is free to change."""
    free = {"model", "model_config"} if "model" in named else set()
    if any(getattr(args, name, None) != run.get(name) for name in ("lora_rank", "load_in_4bit")):
        free.add("model")
    # Other flags, or another day, make other prompts from the same files.
    if "dataset" in named or not edited_data(run, specs(vars(args), "dataset")):
        free.add("dataset")
    return run | {"fingerprints": {name: x for name, x in run.get("fingerprints", {}).items() if name not in free}}


def _require_named_code(stored: Config, named: set[str], words: list[str]) -> None:
    missing = []
    for name in CODE_FLAGS:
        if name not in named and any(is_code(name, spec) for spec in specs(stored, name)):
            missing += [spelled(name), *specs(stored, name)]
    ranks_here, module = os.environ.get("LOCAL_WORLD_SIZE"), getattr(sys.modules["__main__"], "__spec__", None)
    launcher = ["torchrun", "--nproc-per-node", ranks_here] if ranks_here else ["python"]
    command = shlex.join([*launcher, *(["-m", module.name] if module else sys.argv[:1]), *words, *missing])
    cause = "This run used code that its folder names, and a folder never starts code by itself."
    require(not missing, f"{cause} If you trust that code, run:\n\n{command}")


def _as_flag(value: Any, hint: Any) -> Any:
    """A file's value in the flag's type. Files have no tuples, and may have a table where the flag takes JSON."""
    if get_origin(hint) is tuple:
        value = tuple(value) if isinstance(value, list) else (value,)
    elif hint is str and isinstance(value, dict):
        value = json.dumps(value, default=str)
    return check_type(value, hint, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)


def _parse_over(flags: Any, words: list[str], values: Config, where: str) -> Any:
    """Parse with these defaults. `__post_init__` does not run on them, because it also needs the values in `words`."""
    defaults, hints = object.__new__(flags), get_type_hints(flags)
    for name in values.keys() - {"trust_remote_code"}:
        try:
            setattr(defaults, name, _as_flag(values[name], hints[name]))
        except TypeCheckError as error:
            raise UserError(f"{where}: {spelled(name)} cannot be {brief(values[name])}: {brief(error)}") from None
    return tyro.cli(flags, args=words, default=defaults, console_outputs=ranks.rank() == 0)


def parse(flags: Any, words: list[str], from_run: Callable[[Config], Config] | None = None) -> Any:
    """An instance of the dataclass `flags`. `from_run` picks flags from --output-dir, even without --resume."""
    args = typed = tyro.cli(flags, args=words, console_outputs=ranks.rank() == 0)
    for name in ("prompt", "system_prompt", "stop"):
        for text in specs(vars(typed), name):
            fix = "For a line break, write $'\\n' in bash. For the two characters, put the flag in a --config file."
            require(not re.search(TYPED_ESCAPE, text), f"{spelled(name)} has a backslash escape: {text}\n{fix}")
    values: Config = {}
    names = {flag.name for flag in fields(flags)}
    named = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    REPEATED.clear()
    if getattr(args, "config", None):
        values, run = _from_config(Path(args.config).expanduser(), names)
        args = _parse_over(flags, words, values, args.config)
        REPEATED.update(_still_expected(run, args, named) if run else {})
        commits.pin(run.get("commits", {}))
    path = Path(getattr(args, "output_dir", None) or "", "config.json").expanduser()
    has_run = getattr(args, "output_dir", None) and path.is_file()
    if has_run and (from_run or (getattr(args, "resume", False) and holds_work(path.parent))):
        config = _read(path)
        commits.pin(config.get("commits", {}))
        stored = _flags_of_run(from_run(config) if from_run else config, path.parent) if "id" in config else {}
        _require_named_code(stored, named | values.keys(), words)
        values = {name: value for name, value in stored.items() if name in names} | values
        args = _parse_over(flags, words, values, f"{path}, from a run of {config.get('script')}.py")
    if values.get("lora_rank") and not args.lora_rank:  # --lora-rank 0 turns a file's adapter off
        return replace(args, lora_targets=typed.lora_targets)
    return args
