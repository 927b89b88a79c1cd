"""Read and write the tools' files. A tool replaces only what a tool wrote."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import UserError, brief, require
from common.run.code import file_hashes

Row = dict[str, Any]
ROOT = Path(__file__).parents[2]
STORED = ROOT / "benchmark" / "results"
LEDGER = ".plainrl-outputs.json"  # in each folder, the hashes of the files that the tools wrote there
PLACE = ".place"  # in a run of a sweep, the number of its arm, since a shell sorts the folders by name
SCRATCH = ".plainrl-scratch"  # marks a folder that a benchmark made, and may delete


def write_jsonl(path: Path, rows: Iterable[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path: Path | str) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def markdown(header: list[str], rows: list[list[Any]]) -> str:
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in (header, ["---"] * len(header), *rows))


def journal(path: Path) -> Iterator[Row]:
    """The rows of a run's file, if it has one. A run that is still going, or was killed, may have cut the last."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                require(not line.endswith(b"\n"), f"{path}, line {number}, is not JSON.")
                return
            require(isinstance(row, dict) and "step" in row, f"{path}, line {number}, is not from a run.")
            yield row


def read_config(folder: Path) -> Row:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a run's folder: {brief(error)}") from None
    require(isinstance(config, dict) and "script" in config, f"{folder} is not a run's folder: see its config.json.")
    return config


def _ledger(folder: Path) -> dict[str, str]:
    require(not (folder / LEDGER).is_symlink(), f"{folder / LEDGER} is a link. Remove it.")
    try:
        return dict(json.loads((folder / LEDGER).read_bytes())) if (folder / LEDGER).exists() else {}
    except (OSError, ValueError, TypeError):
        raise UserError(
            f"{folder / LEDGER} is damaged. Remove it, with the files that the tools wrote there."
        ) from None


def require_free(*paths: Path) -> None:
    """Refuse a file that no tool wrote, that was edited since, or whose folder cannot be written."""
    for path in paths:
        folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
        require(os.access(folder, os.W_OK), f"Cannot write {path}: {folder} is read-only.")
        known = _ledger(path.parent).get(path.name)
        ours = not path.is_symlink() and path.is_file() and [known] == file_hashes(path)
        fix = "Move it, or write somewhere else."
        require(ours or not os.path.lexists(path), f"{path} exists, and is not as this tool wrote it. {fix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write `path` inside this block. The project's own results and figures are in git, and need no guard."""
    guarded = not any(path.resolve().is_relative_to(folder.resolve()) for folder in (STORED, ROOT / "docs"))
    if guarded:
        require_free(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        if guarded:
            hashes = _ledger(path.parent) | {path.name: file_hashes(path)[0]}
            (path.parent / LEDGER).write_text(json.dumps(hashes, indent=1))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}") from None


def require_scratch(folder: Path) -> None:
    ours = (folder / SCRATCH).exists() and not folder.is_symlink()
    fix = "Move it, or pass another --results."
    require(ours or not folder.exists(), f"{folder} exists, and this command did not make it. {fix}")


def new_scratch(folder: Path) -> None:
    """Make an empty folder, in the place of one that this function made before."""
    require_scratch(folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / SCRATCH).touch()
