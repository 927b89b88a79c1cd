"""Checkpoints. They are written atomically, load on any number of ranks, and run no code when loaded.

A checkpoint is a folder `step-N`. torch.distributed.checkpoint writes the tensors, under the keys
`weights/NAME` (trainable ones only) and `optimizer/NAME/FIELD`. `state.json` has the format version, the
step, the size and CRC-32 of every other file, the carried values (extra state passed to `Run.start`), and its own CRC.

Format version 2 adds `values.pt`, for carried values that JSON would change and optimizer state that is not a
tensor. Version 3 adds the tensors of carried modules, as `modules/NAME/KEY`. A checkpoint is written in the lowest
version that can hold it.
"""

import json
import pickle
import re
import shutil
import warnings
import zlib
from itertools import islice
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

FORMAT_VERSION = 3
VALUES = "values.pt"
_CHECKSUMS: dict[tuple[Path, int], int] = {}  # of the files that this process has written or checked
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
    """torch's reader would unpickle anything. This one allows only tensor metadata."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            try:
                metadata = _MetadataUnpickler(file).load()
                entries = metadata.state_dict_metadata.values()
            except Exception as error:  # garbled bytes can fail in any way
                raise pickle.UnpicklingError(f"its .metadata is unreadable ({brief(error)})") from None
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in entries):
            raise pickle.UnpicklingError("it contains something other than tensors")
        return metadata


def step_folders(root: Path) -> dict[int, Path]:
    """The folders `step-N` by their N, newest first."""
    found = [(int(path.name[5:]), path) for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return dict(sorted(found, reverse=True))


def _own_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


def _version(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_ctime_ns


def _known_checksum(path: Path) -> int:
    """Every save checks the checkpoints that it keeps. A file is read again only if it has changed."""
    if (version := _version(path)) not in _CHECKSUMS:
        _CHECKSUMS[version] = _checksum(path)
    return _CHECKSUMS[version]


def _state_if_intact(folder: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((folder / "state.json").read_text())
        version = state["format_version"]
        require(version <= FORMAT_VERSION, f"{folder} has format version {version}. Upgrade plainrl to read it.")
        intact = state.pop("checksum", None) in (None, _own_checksum(state))  # the first release wrote no checksums
        for name, size in state["files"].items():
            stat, checksum = (folder / name).stat(), state.get("checksums", {}).get(name)
            intact &= stat.st_size == size and checksum in (None, _known_checksum(folder / name))
        return state if intact else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def newest(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest intact checkpoint and its state, or None if there are no checkpoints."""
    folders = step_folders(root).values()
    for folder in folders:
        if state := _state_if_intact(folder):
            return folder, state
        say(f"Skipping {folder}, which is damaged.")
    require(not folders, f"Every checkpoint in {root} is damaged. Restore one, or remove them to start again.")
    return None


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def module_tensors(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """The modules' tensors, by their keys in a checkpoint. They are not copies."""
    states = (module.state_dict(prefix=f"modules/{name}/") for name, module in modules.items())
    return {key: x for state in states for key, x in state.items() if isinstance(x, Tensor)}


def _storable(aside: dict[str, Any]) -> dict[str, Any]:
    for key, value in aside.items():
        obstacle = values.obstacle(value)
        kinds = "numbers, text, tensors and episodes, in lists, tuples, sets and dicts"
        require(not obstacle, f"A checkpoint cannot hold {key}, because of {obstacle}. It can hold {kinds}.")
    return aside


def carried_aside(carried: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The carried values that a JSON round trip would change, keyed as `carried/NAME/FIELD`."""
    every = {f"carried/{name}/{field}": x for name, fields in carried.items() for field, x in fields.items()}
    return _storable({key: x for key, x in every.items() if not values.survives_json(x)})


def save(
    root: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any],
    keep: int,
    modules: dict[str, nn.Module] | None = None,
) -> None:
    """Write a checkpoint for `state["step"]`, and only then delete all but `keep` intact ones. All ranks call it."""
    folder = root / f"step-{state['step']:06d}"
    draft = files.draft_of(folder)
    every: dict[str, Any] = module_tensors(modules or {})
    for name, weight in trainable(model).items():
        every[f"weights/{name}"] = weight.detach()
        every |= {f"optimizer/{name}/{field}": x for field, x in optimizer.state.get(weight, {}).items()}
    tensors = {key: x for key, x in every.items() if isinstance(x, Tensor)}
    carried = state.get("carried", {})
    aside = carried_aside(carried) | _storable({key: x for key, x in every.items() if key not in tensors})
    plain = {name: {field: x for field, x in carried[name].items() if values.survives_json(x)} for name in carried}
    version = 2 if aside else 1
    state = state | {
        "format_version": 3 if modules else version,
        "optimizer": type(optimizer).__name__,
        "carried": plain,
    }
    with files.failing_together(folder):
        for leftover in root.glob(".*.partial") if ranks.rank() == 0 else ():
            shutil.rmtree(leftover)
    with files.failing_together(folder), warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(draft))
        own = {path.name: _checksum(path) for path in draft.glob(f"__{ranks.rank()}_*")}
    totals = {name: total for theirs in ranks.gather([own]) for name, total in theirs.items()}
    with files.failing_together(folder):
        if ranks.rank() != 0:
            return
        shared = len(list(draft.iterdir())) > ranks.world_size()
        require(shared, f"Some ranks' files are not in {draft}. All nodes must share --output-dir.")
        if aside:
            with (draft / VALUES).open("wb") as file:
                torch.save(aside, file)
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        totals |= {name: _checksum(draft / name) for name in sizes.keys() - totals.keys()}
        state |= {"files": sizes, "checksums": totals}
        (draft / "state.json").write_text(json.dumps(state | {"checksum": _own_checksum(state)}))
        files.publish(folder)
        _CHECKSUMS.update({_version(folder / name): total for name, total in totals.items()})
        earlier = [path for step, path in step_folders(root).items() if step < state["step"]]
        kept = islice((path for path in earlier if _state_if_intact(path)), keep - 1)
        for old in set(earlier) - set(kept):
            files.remove(old)


def _blank(field: str, saved: Any, weight: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    """A zero tensor for one field of a weight's optimizer state, with the optimizer's device and sharding."""
    dtype = saved.properties.dtype
    if not saved.size:
        # Only a fused or capturable optimizer counts its steps on the weight's device.
        on_host = field == "step" and not any(optimizer.defaults.get(name) for name in ("fused", "capturable"))
        return torch.zeros((), dtype=dtype, device="cpu" if on_host else weight.device)
    if saved.size == weight.shape:
        return torch.zeros_like(weight, dtype=dtype)
    return weight.new_zeros(saved.size, dtype=dtype)


def load(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, modules: dict[str, nn.Module] | None = None
) -> dict[str, dict[str, Any]]:
    """Fill the model, the optimizer and the modules in place. Returns the carried values, by name and field."""
    weights = trainable(model)
    state = json.loads((folder / "state.json").read_text())
    carried = state.get("carried", {})
    kinds = [kind.__name__ for kind in type(optimizer).__mro__]
    writer = state.get("optimizer", kinds[0])
    require(writer in kinds, f"Cannot resume: {folder} holds the state of {writer}, and this run has {kinds[0]}.")
    try:
        saved = _Reader(folder).read_metadata().state_dict_metadata
        tensors = {f"weights/{name}": weight.detach() for name, weight in weights.items()} | module_tensors(
            modules or {}
        )
        differing = tensors.keys() ^ {key for key in saved if not key.startswith("optimizer/")}
        require(
            not differing,
            f"{folder} holds other trainable weights or carried modules than this run has, such as "
            f"{min(differing, default='')}. Use the script that the run kept, and the flags of its config.json.",
        )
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
