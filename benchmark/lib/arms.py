"""Sort runs into arms. Runs are seeds of one arm only if their code, flags and data are the same."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from benchmark.lib.curves import Curves, read_curves, separate_evaluation
from benchmark.lib.files import PLACE, Row, journal, read_config
from common.console import printable
from common.errors import require
from common.extras.answers.tasks import TASKS
from common.run.code import digest
from common.run.record import CODE_FLAGS, LIBRARIES, NOT_FLAGS, specs
from common.run.stored import upgraded

# These flags only say what a run stores.
NO_EFFECT = {"save_every", "keep_checkpoints", "save_rollouts", "track", "profile"}
NO_EFFECT |= {"export_every", "export_dtype", "merge_lora"}
MEASURED_BY = {"rewards": {"reward", "reward_weights", "env"}, "data sets": {"dataset", "eval_dataset", "eval_prompts"}}
SCORED = "scored with "  # before each flag that benchmark.evaluate changed


@dataclass
class Stored:
    """A run, as its folder has it."""

    folder: Path
    config: Row
    curves: Curves
    last_step: int

    @property
    def finished(self) -> bool:
        return self.last_step >= self.config.get("steps", 0) and "diverged_at" not in self.config

    @property
    def problem(self) -> str:
        if "diverged_at" in self.config:
            return f"{self.folder} failed. It diverged at step {self.config['diverged_at']}."
        return f"{self.folder} is unfinished. It stopped at step {self.last_step} of {self.config.get('steps')}."


@dataclass
class Arm:
    label: str  # the script, and all that sets the arm apart
    script: str
    seeds: dict[int, Stored] = field(default_factory=dict)  # the runs that count
    folders: list[Path] = field(default_factory=list)  # with those that were left out


def _files(hashes: dict[str, str], config: Row, ignore: Collection[str]) -> dict[str, str]:
    """The hashes of code and of data, without those of the files that an ignored flag names."""
    named = {spec for flag in ignore for spec in specs(config, flag)}
    named |= {spec.rpartition(":")[0] for flag in {*ignore} & {*CODE_FLAGS} for spec in specs(config, flag)}
    named |= {*LIBRARIES}
    if "code" in ignore:
        named |= hashes.keys() - {*specs(config, "dataset"), *specs(config, "eval_dataset")}
    return {name: value[:6] for name, value in hashes.items() if name not in named}


def _identity(run: Stored, ignore: Collection[str]) -> Row:
    config, left_out = run.config, {*NOT_FLAGS, *NO_EFFECT, "seed", *ignore}
    copies = [path for path in sorted(run.folder.glob("*.py")) if path.name.startswith(f"{config['script']}.")]
    hashes = config.get("versions", {}) | {f"{config['script']}.py": digest(*map(Path.read_bytes, copies))}
    found = {name: value for name, value in config.items() if name not in left_out} | _files(hashes, config, ignore)
    # A data set's fingerprint is of its tokens, so it changes every day if the chat template writes the date.
    is_known = all(spec in hashes or spec in TASKS for spec in specs(config, "dataset"))
    for flag in ({"model"} if is_known else {"model", "dataset"}) & config.get("fingerprints", {}).keys() - {*ignore}:
        found[f"contents of --{flag}"] = config["fingerprints"][flag][:6]
    if config.get("lr_schedule") == "constant":  # then a run that was extended equals one that was not
        left_out.add("steps")
    for change in config.get("earlier", ()):
        before = {name: value for name, value in change["flags"].items() if name not in left_out}
        for name, value in (before | _files(change.get("files", {}), config, ignore)).items():
            found[f"{name} until step {change['until_step']}"] = value
    if (run.folder / "evaluation.json").is_file() and separate_evaluation(run.folder):
        scored = json.loads((run.folder / "evaluation.json").read_bytes())
        changed = {name: value for name, value in scored["flags"].items() if name not in left_out}
        changed |= _files(scored["files"], scored["flags"], ignore)
        found |= {SCORED + name: value for name, value in changed.items()}
    return found | {"script": config["script"]}


def _label(identity: Row, everyone: Iterable[Row]) -> str:
    """The script, and what sets it apart. Another script's lack of a flag does not."""

    def differs(name: str, peer: Row) -> bool:
        if name in peer:
            return peer[name] != identity[name]
        return peer["script"] == identity["script"] or name.startswith(SCORED) or " until step " in name

    names = [name for name in sorted(identity.keys() - {"script"}) if any(differs(name, peer) for peer in everyone)]
    return " ".join(printable(" ".join([identity["script"], *(f"{name}={identity[name]}" for name in names)])).split())


def _read(folder: Path) -> Stored:
    last_step = max((row["step"] for row in journal(folder / "metrics.jsonl")), default=0)
    return Stored(folder, upgraded(read_config(folder), folder), read_curves(folder), last_step)


def _place(folder: Path) -> int:
    return int((folder / PLACE).read_text()) if (folder / PLACE).is_file() else 0


def _mixtures(arm: Arm) -> list[str]:
    """A note for each way in which an arm's curve is of two rewards or two data sets."""
    notes, configs = [], [run.config for run in arm.seeds.values()]
    for kind, flags in MEASURED_BY.items():
        for run in arm.seeds.values():
            files = {spec.split(":")[0] for flag in flags for spec in specs(run.config, flag) if isinstance(spec, str)}
            for change in run.config.get("earlier", ()):
                if change["flags"].keys() & flags or change.get("files", {}).keys() & files:
                    notes.append(
                        f"The curves of {run.folder} mix two {kind}: it changed after step {change['until_step']}."
                    )
        if any(config.get(flag) != configs[0].get(flag) for config in configs for flag in flags):
            notes.append(f"The curves of {arm.label} mix two {kind}: its seeds differ.")
    if any(len(specs(config, "eval_dataset")) + bool(config.get("holdout")) > 1 for config in configs):
        notes.append(f"The eval/ curves of {arm.label} mix several held-out sets. Each has its own, under eval/NAME/.")
    return notes


def read_arms(folders: Sequence[Path], ignore: Collection[str] = ()) -> tuple[list[Arm], list[str]]:
    """The arms, in the order of their sweep or else of their folders, and notes on runs that are not as they seem."""
    found = [x for x in folders if (x / "config.json").is_file() and (x / "metrics.jsonl").is_file()]
    require(found, f"{folders[0] if folders else 'That'} is not a run's folder, with metrics.jsonl and config.json.")
    others = [x for x in folders if x not in found and not x.is_file()]  # `runs/*` also matches plots and tables
    notes = [f"Left out: {x} is not a run's folder, or has no metrics yet." for x in others]
    runs = [_read(folder) for folder in sorted(dict.fromkeys(found), key=_place)]
    known = {"code"}.union(*(run.config for run in runs))
    require(known >= {*ignore}, f"--ignore takes `code` and the runs' flags, and not {', '.join({*ignore} - known)}.")
    if "code" in ignore:  # an edit or an upgrade may have added flags
        for run, peer in product(runs, runs):
            if run.config["script"] == peer.config["script"]:
                ignore = {*ignore, *(run.config.keys() - peer.config.keys() - NOT_FLAGS)}
    identities = {json.dumps(x, sort_keys=True): x for x in (_identity(run, ignore) for run in runs)}
    arms = {key: Arm(_label(identity, identities.values()), identity["script"]) for key, identity in identities.items()}
    members: dict[str, list[Stored]] = {key: [] for key in arms}
    for run in runs:
        members[json.dumps(_identity(run, ignore), sort_keys=True)].append(run)
    for key, arm in arms.items():
        arm.folders = [run.folder.resolve() for run in members[key]]
        any_finished = any(run.finished for run in members[key])
        for run in sorted(members[key], key=lambda run: (-run.last_step, run.folder.is_symlink())):
            seed = run.config.get("seed", 0)
            if seed in arm.seeds:
                notes.append(f"Left out: {run.folder} repeats seed {seed} of {arm.seeds[seed].folder}.")
            elif any_finished and not run.finished:
                notes.append(f"Left out: {run.problem}")
            else:
                arm.seeds[seed] = run
                notes += [] if run.finished else [run.problem]
        notes += _mixtures(arm)
        if changed := [name.removeprefix(SCORED) for name in identities[key] if name.startswith(SCORED)]:
            cause = f"benchmark.evaluate changed {', '.join(changed)}"
            notes.append(f"The eval/ curves of {arm.label} may not be comparable with others: {cause}.")
    return [*arms.values()], notes
