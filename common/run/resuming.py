"""Load a run's newest checkpoint, and find what is left to do."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from common import ranks
from common.console import say
from common.errors import require
from common.policy import Policy
from common.run import checkpoints, values
from common.run.folder import exports_after, final_step
from common.run.logs import last_evaluation
from common.run.record import EXPORT_FLAGS, Record


@dataclass(frozen=True)
class Training:
    """All that a checkpoint holds."""

    policy: Policy
    optimizer: torch.optim.Optimizer
    modules: dict[str, nn.Module]  # carried ones, whose tensors are saved
    carried: dict[str, Any]  # dataclasses, whose fields are saved

    def carried_fields(self) -> dict[str, dict[str, Any]]:
        return {name: values.fields_of(name, value) for name, value in self.carried.items()}


def load_newest(record: Record, training: Training, steps: int) -> dict[str, Any]:
    """Fill the policy, the optimizer and the carried values from the newest checkpoint. Returns its state."""
    folder, state = checkpoints.newest(record.folder / "checkpoints") or (None, {"step": 0, "journals": {}})
    done = state["step"]
    same = len(set(ranks.gather([done]))) == 1
    require(same, f"The ranks see different checkpoints in {record.folder}. All nodes must share --output-dir.")
    planned = record.previous.get("steps")
    if later := exports_after(record.folder, done, planned):
        cause = f"{later[0]} is newer than the last checkpoint, and a run with other flags cannot make it again."
        fix = f"Resume with the run's own flags, or first move the exports after step {done} elsewhere."
        require(not (record.changed or record.changed_files), f"{cause} {fix}")
    if not folder:
        lost = (record.folder / "model").exists() and final_step(record.folder, planned) != 0
        require(not lost, f"{record.folder} holds a finished run without its checkpoints. Use another --output-dir.")
        return state
    fix = f"To evaluate its result, pass --model {record.folder / 'model'} --steps 0 without --resume."
    require(done <= steps, f"The run has finished {done} steps, more than --steps {steps}. {fix}")
    if record.other_rows:
        then = state["carried"].get("order", {}).get("size")
        today = getattr(training.carried.get("order"), "size", None)
        say(
            f"Warning: the data gave {then} rows when an earlier release made this run. It gives {today} now, and "
            "has another fingerprint. This release reads some rows differently, so it cannot tell whether the "
            "files have changed. The run continues with the current rows."
        )
    for name, fields in checkpoints.load(folder, training.policy, training.optimizer, training.modules).items():
        require(name in training.carried, f"Cannot resume: {folder} carries `{name}`, and this script does not.")
        for field, value in fields.items():
            object.__setattr__(training.carried[name], field, value)  # even if the dataclass is frozen
    say(f"Resuming after step {done}, from {folder}.")
    return state


class Remaining(NamedTuple):
    """What the folder has and lacks, after the step of its checkpoint."""

    ended: bool  # whether an earlier process finished the steps
    evaluated: bool
    evaluation_pending: bool
    has_final_export: bool


def remaining(record: Record, state: dict[str, Any], steps: int, has_held_out: bool) -> Remaining:
    folder, done = record.folder, state["step"]
    ended = bool(record.previous) and done == steps
    evaluated = (done > 0 or ended) and last_evaluation(folder, done).get("step") == done
    due = not state.get("evaluated", True) or (has_held_out if ended else done == 0)
    exported = final_step(folder, record.previous.get("steps")) == done
    exported &= any(folder.glob("model/*.safetensors")) and not record.changed.keys() & EXPORT_FLAGS
    # Rank 0 decides, since it may change the files while another rank still reads them.
    return ranks.gather([Remaining(ended, evaluated, due and not evaluated, ended and exported)])[0]
