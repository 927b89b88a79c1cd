"""Checkpoints that are whole or absent, load on any number of ranks, and hold no code.

A checkpoint is a folder `step-N`. torch.distributed.checkpoint writes the tensors, under the keys
`weights/NAME` (trainable ones only) and `optimizer/NAME/FIELD`. `state.json` holds the format version, the
step, the size and CRC-32 of every other file, whatever else the run carries, and the CRC-32 of all that.

Format version 2 adds `values.pt`, for carried values that JSON would change and optimizer state that is not a
tensor. A checkpoint that needs no such file is still written as version 1.
"""

import json
import pickle
import re
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from common import ranks
from common.console import say
from common.errors import UserError, brief, require
from common.run import files, values

FORMAT_VERSION = 2
VALUES = "values.pt"
_METADATA_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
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
            try:
                metadata = _MetadataUnpickler(file).load()
                entries = metadata.state_dict_metadata.values()
            except Exception as error:  # garbled bytes can fail in any way
                raise pickle.UnpicklingError(f"its .metadata is unreadable ({brief(error)})") from None
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in entries):
            raise pickle.UnpicklingError("it holds something other than tensors")
        return metadata


def _folders(root: Path) -> list[Path]:
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _own_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _state_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((folder / "state.json").read_text())
        version = state["format_version"]
        require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade plainrl to read it.")
        unchanged = state.pop("checksum", None) in (None, _own_checksum(state))
        sized = all((folder / name).stat().st_size == size for name, size in state["files"].items())
        return state if unchanged and sized else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


def _is_intact(folder: Path, state: dict[str, Any]) -> bool:
    """Those of release 0.1.0 have no checksums."""
    return all(_checksum(folder / name) == total for name, total in state.get("checksums", {}).items())


def newest(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint and its state, or None if there are no checkpoints."""
    folders = _folders(root)
    for folder in reversed(folders):
        if (state := _state_if_whole(folder)) and _is_intact(folder, state):
            return folder, state
        say(f"Passing over {folder}, which is damaged.")
    require(not folders, f"Every checkpoint in {root} is damaged. Restore one, or remove them to start again.")
    return None


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _storable(aside: dict[str, Any]) -> dict[str, Any]:
    for key, value in aside.items():
        obstacle = values.obstacle(value)
        kinds = "numbers, text, tensors and episodes, in lists, tuples, sets and dicts"
        require(not obstacle, f"A checkpoint cannot hold {key}, because of {obstacle}. It takes {kinds}.")
    return aside


def carried_aside(carried: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The carried values that JSON would not give back as they were, as `carried/NAME/FIELD`."""
    every = {f"carried/{name}/{field}": x for name, fields in carried.items() for field, x in fields.items()}
    return _storable({key: x for key, x in every.items() if not values.survives_json(x)})


def save(root: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any], keep: int) -> None:
    """Write a checkpoint for `state["step"]`, and only then delete all but the last `keep`. All ranks call it."""
    folder = root / f"step-{state['step']:06d}"
    draft = files.draft_of(folder)
    every: dict[str, Any] = {}
    for name, weight in _weights(model).items():
        every[f"weights/{name}"] = weight.detach()
        every |= {f"optimizer/{name}/{field}": x for field, x in optimizer.state.get(weight, {}).items()}
    tensors = {key: x for key, x in every.items() if isinstance(x, Tensor)}
    carried = state.get("carried", {})
    aside = carried_aside(carried) | _storable({key: x for key, x in every.items() if key not in tensors})
    plain = {name: {field: x for field, x in carried[name].items() if values.survives_json(x)} for name in carried}
    state = state | {"format_version": 2 if aside else 1, "optimizer": type(optimizer).__name__, "carried": plain}
    with files.writing(folder):
        for leftover in root.glob(".*.partial") if ranks.rank() == 0 else ():
            shutil.rmtree(leftover)
        ranks.barrier()
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(draft))
        own = {path.name: _checksum(path) for path in draft.glob(f"__{ranks.rank()}_*")}
        checksums = {name: total for theirs in ranks.gather([own]) for name, total in theirs.items()}
        if ranks.rank() == 0:
            shared = len(list(draft.iterdir())) > ranks.world_size()
            require(shared, f"Some ranks' files are not in {draft}. All nodes must share --output-dir.")
            if aside:
                with (draft / VALUES).open("wb") as file:
                    torch.save(aside, file)
            sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
            checksums |= {name: _checksum(draft / name) for name in sizes.keys() - checksums.keys()}
            state |= {"files": sizes, "checksums": checksums}
            (draft / "state.json").write_text(json.dumps(state | {"checksum": _own_checksum(state)}))
            files.publish(folder)
            earlier = _folders(root)[: _folders(root).index(folder)]
            kept = [path for path in reversed(earlier) if _state_if_whole(path)][: keep - 1]
            for old in set(earlier) - set(kept):
                files.remove(old)
        ranks.barrier()


def _blank(field: str, saved: Any, weight: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    """Room for one field of a weight's optimizer state, placed and sharded as the optimizer would have it."""
    dtype = saved.properties.dtype
    if not saved.size:
        # Only a fused or capturable optimizer counts its steps on the weight's device.
        on_host = field == "step" and not any(optimizer.defaults.get(name) for name in ("fused", "capturable"))
        return torch.zeros((), dtype=dtype, device="cpu" if on_host else weight.device)
    if saved.size == weight.shape:
        return torch.zeros_like(weight, dtype=dtype)
    return weight.new_zeros(saved.size, dtype=dtype)


def load(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Any]]:
    """Fill the model and the optimizer. Returns the carried values, by name and field."""
    weights = _weights(model)
    state = json.loads((folder / "state.json").read_text())
    carried = state.get("carried", {})
    kinds = [kind.__name__ for kind in type(optimizer).__mro__]
    writer = state.get("optimizer", kinds[0])
    require(writer in kinds, f"Cannot resume: {folder} holds the state of {writer}, and this run has {kinds[0]}.")
    try:
        saved = _Reader(folder).read_metadata().state_dict_metadata
        same = {key.removeprefix("weights/") for key in saved if key.startswith("weights/")} == set(weights)
        require(same, f"{folder} holds other trainable weights than this run has. Use the flags of its config.json.")
        tensors = {f"weights/{name}": weight.detach() for name, weight in weights.items()}
        for key in saved.keys() - tensors.keys():
            _, name, field = key.split("/")
            tensors[key] = optimizer.state[weights[name]][field] = _blank(field, saved[key], weights[name], optimizer)
        with warnings.catch_warnings(action="ignore"):
            dcp.load(dict(sorted(tensors.items())), storage_reader=_Reader(folder))
        aside = values.load(folder / VALUES) if VALUES in state["files"] else {}
    except (pickle.UnpicklingError, EOFError, OSError, CheckpointException) as error:
        raise UserError(f"Cannot load {folder}: {brief(error)}. Remove it to resume from the one before.") from None
    for key, value in aside.items():
        section, name, field = key.split("/")
        fields = carried[name] if section == "carried" else optimizer.state[weights[name]]
        fields[field] = value
    return carried
