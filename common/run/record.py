"""What a run's folder records of its origin: config.json and copies of its code. A resume is checked against them."""

import contextlib
import glob
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from common import parts, ranks
from common.console import say
from common.errors import UserError, require
from common.flags import fixed_flags, spelled
from common.models import commits
from common.policy import Policy
from common.run import code, files
from common.run.stored import DATA_VERSION, KEPT_ON_RESUME, Config, DataVerdict, compare_data, upgraded

# The keys of config.json that do not define the experiment.
NOT_FLAGS = {"script", "id", "started", "directory", "world_size", "versions", "output_dir", "resume", "config"}
NOT_FLAGS |= {"script_hash", "diverged_at", *KEPT_ON_RESUME}
EXPORT_FLAGS = ("export_dtype", "merge_lora")
LIBRARIES = ("python", "torch", "plainrl", "transformers", "tokenizers", "peft", "triton")
CODE_FLAGS = ("reward", "tools", "env")  # they may name the user's code
PATH_FLAGS = ("model", "reference", "teacher", "dataset", "eval_dataset", *CODE_FLAGS)
# The config.json of the run that --config names. The parser leaves it here for the `Record`, which only gets the flags.
REPEATED: Config = {}
NOT_THE_MODEL = ("transformers_version", "peft_version", "base_model_name_or_path", "revision")


def specs(config: Config, name: str) -> list[str]:
    """A flag's value or values."""
    value = config.get(name) or []
    return [*map(str, value if isinstance(value, list | tuple) else [value])]


def is_code(name: str, spec: str) -> bool:
    return name in CODE_FLAGS and ":" in spec and not (name == "reward" and spec.startswith("model:"))


def seen_from_here(config: Config) -> Config:
    """A run's flags, with the paths that were relative to another working directory made absolute."""
    directory = config.get("directory", os.getcwd())

    def absolute(name: str, spec: str) -> str:
        kind = "model:" if name == "reward" and spec.startswith("model:") else ""
        path = spec.removeprefix(kind).partition(":")[0]
        is_path = (kind or path.endswith(".py")) if name in CODE_FLAGS else spec not in parts.BUILT_IN_TASKS
        found = is_path and os.path.exists(os.path.join(directory, path))
        return kind + os.path.join(directory, spec.removeprefix(kind)) if found else spec

    moved = dict(config)
    for name in PATH_FLAGS if directory != os.getcwd() else ():
        if paths := [absolute(name, spec) for spec in specs(config, name)]:
            moved[name] = paths if isinstance(config[name], list) else paths[0]
    return moved


def model_fingerprints(policy: Policy) -> dict[str, str]:
    """Of the starting weights, and of the files that say how they are run and where a completion stops."""
    files = [policy.source.config_file, policy.source.adapter or {}]
    settings = [{key: x for key, x in file.items() if key[0] != "_" and key not in NOT_THE_MODEL} for file in files]
    text = json.dumps([settings, sorted({*policy.tokenizer.declared_stop_ids})], sort_keys=True, default=str)
    return {"model": policy.fingerprint, "model_config": code.digest(text.encode())}


def check_fingerprints(
    run: Config, found: dict[str, str], refused: str, fix: str = "", only_upgraded: bool = False
) -> DataVerdict:
    """Refuse other data or another model than a run had. Returns what is known of the data."""
    data = compare_data(run, found["dataset"], only_upgraded) if "dataset" in found else "same"
    details = {
        "dataset": " Its rows, or the prompts made from them, have changed.",
        "model_config": " Its config or its stop tokens have changed.",
    }
    for name, value in found.items():
        differs = run.get("fingerprints", {}).get(name, value) != value
        if differs and (name != "dataset" or data == "changed"):
            flag = "model" if name == "model_config" else name
            cause = f"--{flag} is not what the run started with ({run.get(flag)}).{details.get(name, '')}"
            raise UserError(f"{refused}: {cause} {fix.format(flag=flag)}".strip())
    return data


def edited_data(run: Config, dataset: Sequence[str]) -> bool:
    """Whether any of these files or folders is not among those whose hashes a run recorded."""
    hashes, recorded = _hashes({name: Path(name).expanduser() for name in dataset}), run.get("versions", {})
    return "common" in recorded and not {*hashes.values()} <= {*recorded.values()}


def _hashes(paths: dict[str, Path]) -> dict[str, str]:
    found = {}
    for name, path in paths.items():
        if hashes := code.file_hashes(path):  # a module or a hub id has none
            found[name] = code.digest(str(hashes).encode()) if path.is_dir() else hashes[0]
    return found


def _versions(flags: Config, modules: dict[str, bytes]) -> dict[str, str]:
    """Of the libraries, and a hash of `common` and of each file that has the user's code or data."""
    versions = {"python": sys.version.split()[0], "common": code.common_digest()}
    named = [spec.rpartition(":")[0] for name in CODE_FLAGS for spec in specs(flags, name) if is_code(name, spec)]
    paths = {
        name: Path(name).expanduser() for name in (*named, *specs(flags, "dataset"), *specs(flags, "eval_dataset"))
    }
    for name in named:
        paths |= code.local_modules(paths[name], module="" if paths[name].is_file() else name)
    versions |= _hashes(paths) | {name: code.digest(text) for name, text in modules.items()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"torch": str(torch.__version__)}  # the package's metadata may leave out the build, as +cu130


class Record:
    def __init__(self, folder: Path, script: Path, args: Any, run_id: str, started: datetime) -> None:
        """`script` is the file that makes the `Run`. The launched file is another one if it imports that."""
        main = code.launched(script)
        self.folder, self.flags, self.script_text = folder, type(args), main.read_bytes()
        modules = code.local_modules(main) | ({} if main.samefile(script) else {script.name: script})
        self._modules, self._inner_name = {name: path.read_bytes() for name, path in modules.items()}, script.stem
        flags = asdict(args)
        facts = {"script": main.stem, "id": run_id, "started": started.isoformat(), "directory": os.getcwd()}
        facts["script_hash"] = code.digest(self.script_text)
        world = {"world_size": ranks.world_size(), "versions": _versions(flags, self._modules)}
        self.config: Config = json.loads(json.dumps(flags | facts | world, default=str))
        self.previous: Config = {}  # the config.json that a resume found
        self.other_rows = False  # whether an earlier release read the data, and got another fingerprint
        self.changed: Config = {}  # the earlier values of flags that a resume changes
        self.changed_files: dict[str, str] = {}  # likewise, the earlier hashes of files
        self._next_step: int | None = 1  # the first that this script makes
        self._found = self._on_disk()
        self._repeated = dict(REPEATED)
        REPEATED.clear()

    def _on_disk(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self.folder / "config.json").read_bytes()
        return None

    def read_previous(self) -> None:
        """Take over the identity of the folder's run. Refuse if the script or a `Fixed` flag has changed."""
        try:
            self.previous = previous = upgraded(json.loads(self._found or ""), self.folder, self.config)
            self.config |= {"id": previous["id"], "started": datetime.fromisoformat(previous["started"]).isoformat()}
            commits.pin(previous.get("commits", {}))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"Cannot resume: {self.folder} has no config.json of a plainrl run.") from None
        if previous.get("script") == self._inner_name and "common" not in previous.get("versions", {}):
            previous["script"] = self.config["script"]  # earlier releases named a run after the script that it imported
        moved = seen_from_here(previous)
        # A flag that is newer than the run has not changed.
        changed = {name: old for name, old in previous.items() if self.config.get(name, old) not in (old, moved[name])}
        for name in ("script", *fixed_flags(self.flags)):
            label = "the script" if name == "script" else spelled(name)
            before, today = changed.get(name), self.config[name]
            require(name not in changed, f"Cannot resume: {label} was {before}, and is now {today}.")
        self.changed = {name: old for name, old in changed.items() if name not in NOT_FLAGS}
        if changes := [f"{spelled(name)} {old} -> {self.config[name]}" for name, old in self.changed.items()]:
            say("Flags that differ from the earlier run: " + "; ".join(changes))
        today = self.config["versions"]
        for name, old in previous.get("versions", {}).items():
            new = today.get(name) or today.get(os.path.join(previous.get("directory", ""), name), old)
            if new != old and name not in LIBRARIES:
                self.changed_files[name] = old
                say(f"{name} has changed since the earlier run: its hash was {old}, and is now {new}.")

    def check_unchanged(self) -> None:
        """Another run may have used the folder while this one was loading."""
        require(self._on_disk() == self._found, f"Another run has written to {self.folder} meanwhile. Start again.")

    def check_script_copy(self) -> None:
        """A run that starts from step 1 replaces only an unedited copy that a failed run has left."""
        path = self.folder / f"{self.config['script']}.py"
        if path.is_file():
            found, recorded = code.digest(path.read_bytes()), None
            with contextlib.suppress(ValueError, AttributeError):
                recorded = json.loads(self._found or "").get("script_hash", found)  # earlier releases recorded none
            ours = recorded and found in (recorded, self.config["script_hash"])
            require(ours, f"The run would overwrite {path} with a copy of its script. Use another --output-dir.")

    def _only_upgraded(self) -> bool:
        dataset = specs(self.config, "dataset")
        same_files = {*dataset} <= self.config["versions"].keys() and not edited_data(self.previous, dataset)
        return same_files and "common" in self.changed_files and self.changed.keys() <= {"steps"}

    def identify(self, fingerprints: dict[str, str]) -> None:
        if self.previous:
            data = check_fingerprints(self.previous, fingerprints, "Cannot resume", only_upgraded=self._only_upgraded())
            if data == "read differently":
                say("Warning: this release reads the same data differently. The run continues with the current rows.")
            self.other_rows |= data == "unknown"  # the warning waits for the checkpoint, which has their earlier number
        else:
            fix = "To use it as it is now, name --{flag} on the command line."
            check_fingerprints(self._repeated, fingerprints, "Cannot repeat the run of --config", fix)
        known = self.previous.get("fingerprints", {}) | self.config.get("fingerprints", {})
        if self.other_rows:  # these may be the wrong rows, so the run keeps its own fingerprint and version
            self.config["fingerprints"] = fingerprints | known
        else:
            self.config["fingerprints"] = known | fingerprints | {"version": DATA_VERSION}

    def continue_after(self, done: int, only_exports: bool) -> None:
        """Note what this resume changes. If it neither trains nor evaluates, most changes have no effect."""
        if only_exports:
            self.changed = {name: old for name, old in self.changed.items() if name in ("steps", *EXPORT_FLAGS)}
            self.config = self.config | self.previous | {x: self.config[x] for x in self.changed}
            self.config.pop("diverged_at", None)
            self.changed_files = {}
        change = {"until_step": done, "flags": self.changed}
        if self.changed_files:
            change["files"] = self.changed_files
        has_changed = done and (self.changed or self.changed_files)  # at step 0, the old settings trained nothing
        if earlier := self.previous.get("earlier", []) + ([change] if has_changed else []):
            self.config["earlier"] = earlier
        self._next_step = None if only_exports else done + 1

    def write(self) -> None:
        """Only rank 0 calls it."""
        files.draft_of(self.folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        files.publish(self.folder / "config.json")
        if self._next_step is None:
            return
        self._keep_script(self._next_step)
        for name, text in self._modules.items():  # the hash in the name keeps each version
            path = self.folder / "code" / f"{name.removesuffix('.py').replace('/', '.')}-{code.digest(text)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text)

    def _keep_script(self, step: int) -> None:
        """Copy the script into the folder. If it has been edited since, the earlier copies stay too."""
        name = self.config["script"]
        copies = [*self.folder.glob(f"{glob.escape(name)}.py")]
        copies += sorted(self.folder.glob(f"{glob.escape(name)}.from-step-*.py"))
        if step == 1:  # a run that failed before its first checkpoint may have left its script
            copies = []
        if copies and copies[-1].read_bytes() == self.script_text:
            return
        path = self.folder / (f"{name}.from-step-{step:06d}.py" if copies else f"{name}.py")
        files.draft_of(path).write_bytes(self.script_text)
        files.publish(path)
        if copies:
            say(f"The script differs from {copies[-1]}, and is kept as {path.name}.")
