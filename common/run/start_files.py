"""What an export takes from its starting model."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from common.chat.images import PROCESSOR_FILES
from common.errors import UserError
from common.models.loader import COMMITS
from common.policy import Policy

# The only files that are copied, with the tokenizer's own and the code that these name. The folder may have others.
CONFIGS = ["config.json", "tokenizer_config.json", *PROCESSOR_FILES]
KEPT = [*CONFIGS, "generation_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"]
KEPT += ["vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v?", "spiece.model"]
KEPT += ["tekken.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
KEPT += [name + suffix for name in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")]


def _named_code(folder: Path) -> set[Path]:
    """The modules that an `auto_map` names, as "module.Class", and those that they import."""
    maps = [json.loads(path.read_bytes()).get("auto_map") for name in CONFIGS if (path := folder / name).exists()]
    named = [path for path in folder.glob("*.py") if f'"{path.stem}.' in json.dumps(maps)]
    return {Path(file) for path in named for file in (path, *get_relative_import_files(path))}


def kept_files(name: str, config_name: str, tokenizer_files: Iterable[str] = ()) -> dict[Path, Path]:
    """The files of a folder or hub id, by their paths inside it."""
    patterns, commit = [*KEPT, *tokenizer_files], COMMITS.get(name)
    try:
        folder = Path(cached_file(name, config_name, revision=commit, local_files_only=True) or "").parent
    except (OSError, ValueError):  # transformers takes a missing folder for a hub id, and complains about that
        cause = f"The starting model {name}, whose files the export copies, has been moved or deleted."
        raise UserError(f"{cause} Put it back.") from None
    if commit:
        with suppress(Exception):  # without a network, the cache still has all that loading needed
            snapshot_download(name, revision=commit, allow_patterns=[*patterns, "*.py"], ignore_patterns="*/*")
    paths = {path for pattern in patterns for path in folder.glob(pattern)} | _named_code(folder)
    return {path.relative_to(folder): path for path in paths}


def copy(policy: Policy, folder: Path) -> None:
    source, tokenizer = policy.source, policy.tokenizer
    tokenizer_files = tokenizer.inner.vocab_files_names.values()
    kept = kept_files(source.base, "config.json", tokenizer_files)
    if source.adapter:
        own = kept_files(source.name, "adapter_config.json", tokenizer_files)
        if Path("tokenizer_config.json") in own:  # these two would override the adapter's own tokenizer
            kept = {name: x for name, x in kept.items() if name.stem not in ("special_tokens_map", "added_tokens")}
        kept |= own
    if tokenizer.processor_options:
        tokenizer.processor.save_pretrained(folder)
    for name, path in kept.items():
        if not ("processor" in name.name and (folder / name).exists()):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
