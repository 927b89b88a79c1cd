"""Make a run in this process, and read what any run wrote."""

import importlib
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from benchmark.lib.files import Row, read_jsonl
from common.run.lifecycle import HELD_OPEN

LIST_FLAGS = ("dataset", "eval_dataset", "reward", "reward_weights", "stop")


def train(script: str, **values: Any) -> Path:
    """Run a script with these flags. Returns its folder."""
    module = importlib.import_module(script)
    for name in values.keys() & LIST_FLAGS:
        values[name] = tuple(values[name]) if isinstance(values[name], list | tuple) else (values[name],)
    args = module.Args(**values)
    with HELD_OPEN:
        module.main(args)
    return Path(args.output_dir)


def metrics(folder: Path | str) -> list[Row]:
    """Without the figures that depend on the machine."""
    rows = read_jsonl(Path(folder, "metrics.jsonl"))
    return [{k: v for k, v in row.items() if not k.startswith(("time/", "memory/", "tokens_per"))} for row in rows]


def rollouts(folder: Path | str, step: int | None = None) -> list[Row]:
    return [row for row in read_jsonl(Path(folder, "rollouts.jsonl")) if step in (None, row["step"])]


def tensors(folder: Path | str, step: int, containing: str = "") -> dict[str, Tensor]:
    """A checkpoint's, or those whose keys match the pattern."""
    path = Path(folder, "checkpoints", f"step-{step:06d}")
    entries: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    wanted = [(key, entry) for key, entry in entries.items() if re.search(containing, key)]
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in wanted}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def weights(folder: Path | str, step: int) -> dict[str, Tensor]:
    return {key.split("/")[1]: value for key, value in tensors(folder, step, "^weights/").items()}


def gradient(folder: Path | str, step: int) -> dict[str, Tensor]:
    """The gradient that a step applied, recovered from Adam's first moments before and after it."""
    before = tensors(folder, step - 1, "/exp_avg$") if step > 1 else {}
    moments = tensors(folder, step, "/exp_avg$")
    return {key.split("/")[1]: (value - 0.9 * before.get(key, 0)) / 0.1 for key, value in moments.items()}
