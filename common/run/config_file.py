"""`--config FILE`: flags from a run's config.json, or from a TOML or JSON file of them."""

import argparse
import json
import sys
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from common.console import say
from common.errors import UserError, brief, require
from common.flags import spelled
from common.models.settings import ALL_LINEAR
from common.run.lifecycle import RECORDS

# These keys of a run's config.json do not define the experiment, so --config ignores them.
NOT_TAKEN = {"script", "id", "started", "world_size", "versions", "output_dir", "resume", "config", *RECORDS}


def _read(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read --config {path}: {brief(error)}. It takes .json and .toml files.") from None
    require(isinstance(values, dict), f"--config {path} must hold an object of flags.")
    values = {name.lstrip("-").replace("-", "_"): value for name, value in values.items()}
    if "id" not in values or "script" not in values:
        return values
    if values["script"] != Path(sys.argv[0]).stem:
        other = f"{values['script']}.py"
        say(f"Warning: {path} is from a run of {other}. Only its flags are taken. To repeat that run, start {other}.")
    if values.get("steps") == 0 and values.get("dataset") == values.get("eval_dataset"):
        values.pop("dataset", None)  # an evaluation-only run copied it from --eval-dataset
    earlier_default = {"lora_targets": list(ALL_LINEAR)} if values.get("lora_rank") else {}
    return earlier_default | {name: value for name, value in values.items() if name not in NOT_TAKEN}


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [spelled(name if value else f"no_{name}")]
    if isinstance(value, list):
        return [spelled(name), *map(str, value)]
    return [f"{spelled(name)}={json.dumps(value) if isinstance(value, dict) else value}"]


def with_config(flags: type, words: list[str]) -> list[str]:
    """The file's flags, followed by the command line. A flag that is in both comes from the command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    parser.add_argument("--lora-rank", "--lora_rank", nargs="?")
    known = parser.parse_known_args(words)[0]
    if not (path := known.config):
        return words
    values = _read(path.expanduser())
    if known.lora_rank == "0":
        values.pop("lora_targets", None)
    unknown = ", ".join(map(spelled, sorted(values.keys() - {flag.name for flag in fields(flags)})))
    require(not unknown, f"--config {path} has {unknown}, which this script does not take.")
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    taken = [name for name in values if not given & {spelled(name), spelled(f"no_{name}")}]
    return [word for name in taken for word in _words(name, values[name])] + words
