"""An export's model card. People publish it, so it has no local path and no text of a prompt."""

import json
import os
import re
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin, get_type_hints

from common.console import code_block
from common.models.loader import LOADERS
from common.policy import Policy
from common.run.offline import is_offline, shown_name
from common.run.record import PATH_FLAGS, Config, Record, seen_from_here

SHOWN_TEXTS = ("lora_targets", "stop", *PATH_FLAGS)  # beside the flags that choose from a list
IN_4_BITS = """\
from peft import PeftModel
from transformers import {loader}, BitsAndBytesConfig

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{dtype}")
base = {loader}.from_pretrained({base!r}, quantization_config=nf4, dtype="float32")
model = PeftModel.from_pretrained(base, "THIS_ADAPTER")"""


def _base_name(spec: str, on_hub: Collection[str]) -> str:
    """A hub id stays whole. A path loses its folders, and keeps a function or a label after it."""
    kind = "model:" if spec.startswith("model:") else ""
    place = spec.removeprefix(kind)
    name = place.partition(":")[0]
    like_hub_id = re.fullmatch(r"\w[\w.-]*/[\w-]+(:[^/]*)?", place) and not any(map(os.path.exists, (name, place)))
    return kind + (place if name in on_hub or like_hub_id else os.path.basename(os.path.abspath(place)))


def without_paths(config: Config) -> Config:
    """A run's config.json, for others to see. A fork's flag that begins like a path is taken for one."""

    def shown(name: str, value: Any) -> Any:
        if name in ("versions", "files") and isinstance(value, dict):
            return {os.path.basename(path): version for path, version in value.items()}
        if isinstance(value, dict):
            return {key: shown(key, x) for key, x in value.items() if key not in ("directory", "output_dir", "config")}
        if isinstance(value, list):
            return [shown(name, x) for x in value]
        if not isinstance(value, str) or name in ("prompt", "system_prompt", "stop"):
            return value
        is_path = name in PATH_FLAGS or re.match(r"[/~.].*/", value)
        return _base_name(value, config.get("commits", ())) if is_path else value

    return shown("", seen_from_here(config))


def _is_choice(hint: Any) -> bool:
    return get_origin(hint) is Literal or any(map(_is_choice, get_args(hint)))


def _public(flags: Config, hints: dict[str, Any]) -> Config:
    shown = {}
    for name, value in flags.items():
        items = value if isinstance(value, list) else [value]
        has_text = any(x and not isinstance(x, int | float) for x in items)
        if not has_text or name in SHOWN_TEXTS or _is_choice(hints.get(name)):
            shown[name] = value
        else:
            shown[name] = "(not shown)"
    return shown


def model_card(
    record: Record, policy: Policy, is_adapter: bool, step: int, evaluation: dict[str, Any], coverage: str
) -> str:
    config, hints, script = without_paths(record.config), get_type_hints(record.flags), record.config["script"]
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["plainrl", script]}
    if policy.source.base in config["commits"]:  # the hub accepts only its own ids here
        header["base_model"] = policy.source.base
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# A policy trained with {script}.py",
        f"`{script}.py` trained this {'LoRA adapter' if is_adapter else 'model'} for {step:,} steps, with plainrl.",
    ]
    if is_adapter and policy.settings.load_in_4bit:
        names = {"loader": LOADERS[policy.source.kind], "base": _base_name(policy.source.base, config["commits"])}
        sections.append("It was trained on the base model in 4 bits, so load it that way:")
        sections.append(code_block(IN_4_BITS.format(**names, dtype=str(policy.dtype).removeprefix("torch."))))
    if evaluation:
        when = f"after step {evaluation['step']}" if evaluation["step"] else "before training"
        sections.append(f"## Last evaluation, {when}")
        if is_offline(config):
            evaluation = {shown_name(name): value for name, value in evaluation.items()}
            sections.append(
                "The run was offline: these figures are about given completions, and none is the model's own."
            )
        if "eval/rows" in evaluation:
            sections.append(coverage.replace("{rows}", f"{evaluation['eval/rows']:,}"))
        sections.append(code_block(json.dumps(evaluation, indent=2)))
    settings = _public({name: config[name] for name in hints if name in config}, hints)
    settings |= {name: config[name] for name in ("world_size", "commits", "fingerprints", "versions")}
    for change in config.get("earlier", ()):
        earlier = {"until_step": change["until_step"], "flags": _public(change["flags"], hints)}
        settings.setdefault("earlier", []).append(earlier)
    return "\n\n".join([*sections, "## Settings", code_block(json.dumps(settings, indent=2))]) + "\n"
