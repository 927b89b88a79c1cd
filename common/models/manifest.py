"""An export's record of itself: its step, the fingerprint of its base model, and the hash of each file."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

NAME = "plainrl.json"


def _hashes(folder: Path) -> dict[str, str]:
    hashes = {}
    for path in sorted(folder.rglob("*")):
        if path.is_symlink():
            hashes[str(path.relative_to(folder))] = "a link"
        elif path.is_file() and path != folder / NAME:
            with path.open("rb") as file:
                hashes[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def write(folder: Path, facts: dict[str, Any]) -> None:
    (folder / NAME).write_text(json.dumps(facts | {"files": _hashes(folder)}, indent=2) + "\n")


def read(folder: Path) -> dict[str, Any]:
    """Empty for any other folder, such as an export from before version 0.3."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / NAME).read_bytes()))
    return {}


def step_of(folder: Path) -> int | None:
    """The step of a run's model/. Before version 0.3, only the card had it."""
    if facts := read(folder):
        return facts.get("step")
    with suppress(OSError):
        if found := re.search(rb'\n {6}"steps": (\d+),', (folder / "README.md").read_bytes()):
            return int(found[1])
    return None


def foreign_files(folder: Path) -> list[str]:
    """The files that the export is not known to have written as they are now."""
    own = read(folder).get("files", {})
    return [name for name, found in _hashes(folder).items() if own.get(name) != found]
