"""What an export takes from its starting model."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from common.chat.images import PROCESSOR_FILES
from common.errors import UserError
from common.models.loader import Source
from common.policy import Policy

# The only files that are copied, with the tokenizer's own and the code that these name. The folder may have others.
CONFIGS = ["config.json", "tokenizer_config.json", *PROCESSOR_FILES]
KEPT = [*CONFIGS, "generation_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"]
KEPT += ["vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v?", "spiece.model"]
KEPT += ["tekken.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
KEPT += [name + suffix for name in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")]
INDEX = "model.safetensors.index.json"


def _named_code(folder: Path) -> set[Path]:
    """The modules that an `auto_map` names, as "module.Class", and those that they import."""
    maps = [json.loads(path.read_bytes()).get("auto_map") for name in CONFIGS if (path := folder / name).exists()]
    named = {path for path in folder.glob("*.py") if f'"{path.stem}.' in json.dumps(maps)}
    for path in list(named):
        with suppress(OSError, ValueError):  # then the run has not loaded it either
            named |= {*map(Path, get_relative_import_files(path))}
    return named


def _patterns(policy: Policy) -> list[str]:
    return [*KEPT, *policy.tokenizer.inner.vocab_files_names.values()]


def fetch(policy: Policy) -> None:
    """Download the files that loading did not need, such as a licence, so that the export needs no network."""
    patterns = [*_patterns(policy), "*.py"]
    for name, commit in policy.source.places.items():
        with suppress(Exception):  # without a network, the cache still has all that loading needed
            if commit:
                snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*")


def folder_of(source: Source, adapter: bool = False) -> Path:
    """The folder or the cached files of the base model, or of its adapter."""
    name, config = (source.name, "adapter_config.json") if adapter else (source.base, "config.json")
    try:
        return Path(cached_file(name, config, revision=source.places[name], local_files_only=True) or "").parent
    except (OSError, ValueError):  # transformers takes a missing folder for a hub id, and complains about that
        cause = f"The starting model {name}, whose files the export copies, has been moved or deleted."
        raise UserError(f"{cause} Put it back.") from None


def _kept_files(folder: Path, patterns: Iterable[str]) -> dict[Path, Path]:
    """By their paths inside the folder."""
    paths = {path for pattern in patterns for path in folder.glob(pattern)} | _named_code(folder)
    return {path.relative_to(folder): path for path in paths}


def copy(policy: Policy, folder: Path) -> None:
    source, tokenizer = policy.source, policy.tokenizer
    kept = _kept_files(folder_of(source), _patterns(policy))
    if source.adapter:
        own = _kept_files(folder_of(source, adapter=True), _patterns(policy))
        if Path("tokenizer_config.json") in own:  # these two would override the adapter's own tokenizer
            kept = {name: x for name, x in kept.items() if name.stem not in ("special_tokens_map", "added_tokens")}
        kept |= own
    if tokenizer.processor_options:
        tokenizer.processor.save_pretrained(folder)
    for name, path in kept.items():
        if not ("processor" in name.name and (folder / name).exists()):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    paths = [key for key, x in value.items() if key.endswith("name_or_path") or key.endswith("_file") and "/" in str(x)]
    return {key: _without_paths(x) for key, x in value.items() if key not in paths}


def remove_paths(folder: Path) -> None:
    """transformers notes where it found a model's files, and never reads those notes."""
    for path in filter(Path.exists, (folder / name for name in CONFIGS)):
        stored = json.loads(path.read_bytes())
        if (public := _without_paths(stored)) != stored:
            path.write_text(json.dumps(public, indent=2) + "\n")


def _tensor_files(folder: Path, name: str | None = None) -> dict[str, Path]:
    """The safetensors file of each tensor. `name` is that of the weights or their index, if it is not the usual one."""
    for path in [folder / name] if name else [folder / "model.safetensors", folder / INDEX]:
        if path.is_file() and path.suffix == ".json":
            return {key: folder / file for key, file in json.loads(path.read_bytes())["weight_map"].items()}
        if path.is_file():
            with safe_open(path, "pt") as file:
                return dict.fromkeys(file.keys(), path)
    return {}


def add_unused_tensors(model: Any, source: Source, folder: Path) -> None:
    """Copy the tensors that transformers skips on loading, such as a draft head. Other libraries expect them."""

    def bare(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.")

    start = _tensor_files(folder_of(source), source.config_file.get("transformers_weights"))
    saved = _tensor_files(folder)
    known = {*map(bare, (*saved, *model.state_dict()))}
    unused = [name for name in start if bare(name) not in known]
    if {*map(bare, saved)} - {*map(bare, start)}:  # some were renamed or unpacked, so their old names only seem unused
        skipped = model._keys_to_ignore_on_load_unexpected or ()
        unused = [name for name in unused if any(re.search(pattern, name) for pattern in skipped)]
    if not unused:
        return
    last = max(saved.values())
    tensors = load_file(last)
    for name in unused:
        with safe_open(start[name], "pt") as file:
            tensors[name] = file.get_tensor(name)
    last.unlink()  # the loaded tensors still map the old file
    save_file(tensors, last, {"format": "pt"})
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(unused, last.name)
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
