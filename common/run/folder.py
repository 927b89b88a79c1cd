"""Refuse a folder in which a run would overwrite work, or write outside of it."""

import fcntl
import json
from contextlib import suppress
from pathlib import Path
from typing import IO

from common.errors import UserError, brief, require
from common.models import manifest
from common.run.checkpoints import step_folders
from common.run.logs import JOURNALS

RESULTS = ("checkpoints", "model", "models")
# All that a run writes at the top of its folder, beside the copies of its script.
WRITTEN = (*RESULTS, *JOURNALS, "config.json", "code", "images", "wandb", "trace-rank*.json", ".lock", ".*.partial")


def last_logged_step(folder: Path) -> int:
    steps = [0]
    with suppress(OSError, ValueError, KeyError, TypeError), (folder / "metrics.jsonl").open() as file:
        for line in file:  # a crash may have cut the last one
            steps.append(json.loads(line)["step"])
    return steps[-1]


def holds_work(folder: Path) -> bool:
    """Whether a new run would overwrite any results. A run that failed before its first step left nothing."""
    if any((folder / name).exists() for name in RESULTS) or last_logged_step(folder):
        return True
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((folder / "config.json").read_text())
        if config["script"]:
            return config["steps"] == 0 and (folder / "metrics.jsonl").exists()  # a finished evaluation
    return any((folder / name).exists() for name in ("config.json", *JOURNALS))


def lock(folder: Path, script: str) -> IO[str]:
    """Workers can outlive a killed torchrun, and two writers would corrupt the run. Close the result to unlock."""
    folder.mkdir(parents=True, exist_ok=True)
    written = [path for path in folder.iterdir() if any(map(path.match, (*WRITTEN, f"{script}*.py")))]
    written += [path for name in ("checkpoints", "models", "code", "images") for path in folder.glob(f"{name}/*")]
    for path in written:
        is_link = path.is_symlink() or (path.name in JOURNALS and path.stat().st_nlink > 1)
        require(not is_link, f"{path} is a link, and a run writes only into its own folder. Replace it with a copy.")
    file = (folder / ".lock").open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, a forked child does not inherit it
    except (BlockingIOError, PermissionError):
        raise UserError(f"Another process is still writing to {folder}. Stop it first.") from None
    except OSError:
        pass  # some network file systems have no locks
    return file


def final_step(folder: Path, planned_steps: int | None) -> int | None:
    """The step of model/. If an old export does not say, it is that of the run's end, provided the run has ended."""
    if not (folder / "model").exists():
        return None
    step = manifest.step_of(folder / "model")
    return planned_steps if step is None and last_logged_step(folder) == planned_steps else step


def exports_after(folder: Path, step: int, planned_steps: int | None) -> list[Path]:
    later = [path for number, path in step_folders(folder / "models").items() if number > step]
    return [folder / "model", *later] if (final_step(folder, planned_steps) or 0) > step else later


def require_unedited(export: Path) -> None:
    """For an export that the run would replace. One that recorded nothing is kept under another name instead."""
    if manifest.read(export) and (edited := manifest.foreign_files(export)):
        cause = f"This run would replace {export}, in which you have added or edited {brief(edited)}."
        raise UserError(f"{cause} Rename that folder, or move it elsewhere.")
