"""Checkpoints that are whole or absent, load on any number of ranks, and hold no code.

A checkpoint is a folder `step-N`. torch.distributed.checkpoint writes the tensors, under the keys
`weights/NAME` (trainable ones only) and `optimizer/NAME/FIELD`. `state.json` holds the format version, the
step, the size of every other file, and whatever else the run carries.
"""

import json
import pickle
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from common import ranks
from common.console import say
from common.errors import UserError, brief, require
from common.run import files

FORMAT_VERSION = 1
_METADATA_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "float64", "bfloat16", "int64"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_TYPES.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader would unpickle anything. This one admits only descriptions of tensors."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds something other than tensors")
        return metadata


def _folders(root: Path) -> list[Path]:
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _state_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((folder / "state.json").read_text())
        version = state["format_version"]
        require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade plainrl to read it.")
        return state if all((folder / name).stat().st_size == size for name, size in state["files"].items()) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def newest(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint and its state, or None if there are no checkpoints."""
    folders = _folders(root)
    for folder in reversed(folders):
        if state := _state_if_whole(folder):
            return folder, state
        say(f"Passing over {folder}, which is damaged.")
    require(not folders, f"Every checkpoint in {root} is damaged. Restore one, or remove them to start again.")
    return None


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def save(root: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any], keep: int) -> None:
    """Write a checkpoint for `state["step"]`, and only then delete all but the last `keep`. All ranks call it."""
    folder = root / f"step-{state['step']:06d}"
    draft = files.draft_of(folder)
    tensors = {}
    for name, weight in _weights(model).items():
        tensors[f"weights/{name}"] = weight.detach()
        tensors |= {f"optimizer/{name}/{field}": value for field, value in optimizer.state.get(weight, {}).items()}
    with files.writing(folder):
        for leftover in root.glob(".*.partial") if ranks.rank() == 0 else ():
            shutil.rmtree(leftover)
        ranks.barrier()
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(draft))
        if ranks.rank() == 0:
            sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
            require(
                len(sizes) > ranks.world_size(),
                f"Some ranks' files are not in {draft}. All nodes must share --output-dir.",
            )
            (draft / "state.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "files": sizes} | state))
            files.publish(folder)
            earlier = _folders(root)[: _folders(root).index(folder)]
            kept = [path for path in reversed(earlier) if _state_if_whole(path)][: keep - 1]
            for old in set(earlier) - set(kept):
                files.remove(old)
        ranks.barrier()


def load(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights = _weights(model)
    try:
        saved = _Reader(folder).read_metadata().state_dict_metadata
        same = {key.removeprefix("weights/") for key in saved if key.startswith("weights/")} == set(weights)
        require(same, f"{folder} holds other trainable weights than this run has. Use the flags of its config.json.")
        tensors = {f"weights/{name}": weight.detach() for name, weight in weights.items()}
        for key in saved.keys() - tensors.keys():
            _, name, field = key.split("/")
            weight = weights[name]
            # A fused optimizer counts its steps on the weight's device.
            blank = torch.zeros((), device=weight.device) if field == "step" else torch.zeros_like(weight)
            tensors[key] = optimizer.state[weight][field] = blank
        with warnings.catch_warnings(action="ignore"):
            dcp.load(dict(sorted(tensors.items())), storage_reader=_Reader(folder))
    except (pickle.UnpicklingError, EOFError, OSError, CheckpointException) as error:
        raise UserError(f"Cannot load {folder}: {brief(error)}. Remove it to resume from the one before.") from None
