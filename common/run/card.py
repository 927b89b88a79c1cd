"""An export's model card. People publish it, so it has no local path and no text of a prompt."""

import json
import os
import re
from typing import Any, Literal, get_args, get_origin, get_type_hints

from common.console import code_block
from common.models.loader import COMMITS
from common.run.record import PATH_FLAGS, Config, Record

SHOWN_TEXTS = ("lora_targets", "stop")  # beside the flags that choose from a list


def _base_name(spec: str) -> str:
    """A hub id stays whole. A path loses its folders, and keeps a function or a label after it."""
    kind = "model:" if spec.startswith("model:") else ""
    path, colon, rest = spec.removeprefix(kind).partition(":")
    on_hub = path in COMMITS or (re.fullmatch(r"\w[\w.-]*/[\w-]+", path) and not os.path.exists(path))
    return kind + (path if on_hub else os.path.basename(os.path.abspath(path))) + colon + rest


def _is_choice(hint: Any) -> bool:
    return get_origin(hint) is Literal or any(map(_is_choice, get_args(hint)))


def _public(flags: Config, hints: dict[str, Any]) -> Config:
    shown = {}
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        has_text = any(x and not isinstance(x, int | float) for x in items)
        if name in PATH_FLAGS and has_text:
            shown[name] = [*map(_base_name, value)] if isinstance(value, list) else _base_name(value)
        elif not has_text or name in SHOWN_TEXTS or _is_choice(hints.get(name)):
            shown[name] = value
        else:
            shown[name] = "(not shown)"
    return shown


def model_card(record: Record, base: str, is_adapter: bool, evaluation: dict[str, Any], coverage: str) -> str:
    config, hints, script = record.config, get_type_hints(record.flags), record.config["script"]
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["plainrl", script]}
    if base in config["commits"]:  # the hub accepts only its own ids here
        header["base_model"] = base
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# A policy trained with {script}.py",
        f"`{script}.py` trained this {'LoRA adapter' if is_adapter else 'model'}, with plainrl.",
    ]
    if evaluation:
        when = f"after step {evaluation['step']}" if evaluation["step"] else "before training"
        sections.append(f"## Last evaluation, {when}")
        if "eval/rows" in evaluation:
            sections.append(coverage.replace("{rows}", f"{evaluation['eval/rows']:,}"))
        sections.append(code_block(json.dumps(evaluation, indent=2)))
    settings = _public({name: config[name] for name in hints if name not in ("output_dir", "config")}, hints)
    settings |= {name: config[name] for name in ("world_size", "commits", "fingerprints")}
    settings["versions"] = {os.path.basename(name): version for name, version in config["versions"].items()}
    for change in config.get("earlier", ()):
        earlier = {"until_step": change["until_step"], "flags": _public(change["flags"], hints)}
        settings.setdefault("earlier", []).append(earlier)
    return "\n\n".join([*sections, "## Settings", code_block(json.dumps(settings, indent=2))]) + "\n"
