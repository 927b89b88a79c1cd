"""A run's folder. The script's `main` says when to log, save, export and stop, and `Run` does it."""

import contextlib
import copy
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common import interrupts, ranks
from common.console import say
from common.data.prompts import Order
from common.errors import UserError, import_extra, require
from common.interrupts import Interrupted
from common.models import manifest
from common.models.loader import COMMITS
from common.policy import Policy
from common.run import checkpoints, files, start_files, values
from common.run.card import model_card
from common.run.code import launched
from common.run.export import export, sample_weights
from common.run.folder import exports_after, final_step, holds_work, lock, require_unedited
from common.run.logs import Logs, last_evaluation
from common.run.metrics import FINITE_GRADIENTS, Meter
from common.run.offline import is_offline
from common.run.record import EXPORT_FLAGS, Record, model_fingerprints
from common.run.stalls import Stalls

MAX_SKIPPED_STEPS = 3  # in a row, for a gradient that is not finite
# Rounding alone gives a sampler_gap under 1e-4 in float32, and of 0.026 on SmolLM2-135M in bfloat16.
MAX_SAMPLER_GAP = {torch.float32: 0.01, torch.bfloat16: 0.25}
SAMPLER_GAP_WARNING = (
    "Warning: sampler_gap is far above what rounding explains, so the tokens were not sampled from the model that is "
    "trained on them. Usually the sampler has missed a change to the policy, such as a hook or a swapped module, or "
    "`sample` changes the logits and training does not. Try --no-fast-path. A large gap is normal if the script "
    "changes sampling on purpose, or trains on episodes from earlier steps."
)
# The lock, logs and signal handlers of this process's run. `launch` closes them too, however `main` ends.
HELD_OPEN = contextlib.ExitStack()


class Run:
    """Every rank must call every method. `args` goes to config.json, and the keywords are flags of the same names."""

    def __init__(
        self,
        script_file: str,
        args: Any,
        *,
        output_dir: str | None,
        steps: int,
        resume: bool = False,
        keep_checkpoints: int = 2,
        export_dtype: str | None = None,
        merge_lora: bool = False,
        save_rollouts: bool = False,
        track: bool = False,
        profile: bool = False,
    ) -> None:
        """Check the folder. Nothing is written before `start`, so a mistyped flag leaves nothing behind."""
        self.steps, self.resume, self.keep = steps, resume, keep_checkpoints
        self.export_dtype, self.merge_lora = export_dtype, merge_lora
        self.save_rollouts, self.track, self.profile = save_rollouts, track, profile
        require(output_dir or not resume, "--resume needs the --output-dir of the run.")
        if track:
            import_extra("wandb", "wandb", "--track")
        script, (now, run_id) = Path(script_file), ranks.gather([(datetime.now(), uuid.uuid4().hex[:8])])[0]
        name = f"{launched(script).stem}-{now:%Y%m%d-%H%M%S}-{run_id[:4]}"
        self.folder = Path(output_dir or f"runs/{name}").expanduser()
        require(self.folder.is_dir() or not self.folder.exists(), f"--output-dir {self.folder} is a file.")
        self.record = Record(self.folder, script, args, run_id, now)
        used = holds_work(self.folder)
        require(resume or not used, f"{self.folder} holds an earlier run. Pass --resume, or another --output-dir.")
        if used:
            self.record.read_previous()
        if not (self.folder / "checkpoints").exists():
            self.record.check_script_copy()
        self.started = datetime.fromisoformat(self.record.config["started"])  # a resume keeps the first start's time
        self.logs: Logs | None = None  # only on rank 0, and only if there is work to do
        self._say_once, self._stalls = cache(say), Stalls(steps)
        self._exported, self._recorded, self._coverage = False, False, ""

    def identify(self, *, coverage: str = "", **fingerprints: str) -> None:
        """Record the fingerprints of the data or the model. Refuse to resume if they have changed.

        `coverage` says which rows an evaluation covers, for the model card. It is empty without held-out data.
        """
        self._coverage = coverage or self._coverage
        self.record.identify(fingerprints)

    # --- Starting and resuming ----------------------------------------------------------------------------------------

    def start(self, policy: Policy, optimizer: torch.optim.Optimizer, **carried: Any) -> int:
        """Open the folder and load its newest checkpoint, if any. Returns the number of finished steps.

        Checkpoints also store `carried`: the fields of a dataclass, or the tensors of a module. None is left out.
        From here on, a signal only asks the run to stop, which it does in the methods under "Stopping".
        """
        self.policy, self.optimizer = policy, optimizer
        self.modules = {name: x for name, x in carried.items() if isinstance(x, nn.Module)}
        self.carried = {name: x for name, x in carried.items() if x is not None and name not in self.modules}
        if set(policy.moving_references) - set(self.modules.values()):
            say("Warning: a resume will reset the moving reference. Pass it to `run.start` to save it.")
        if policy.settings.longest - 1 > policy.budget:
            say(f"An episode longer than --micro-batch-tokens {policy.budget} will get its own micro-batch.")
        self.identify(**model_fingerprints(policy))
        self.record.config["commits"] = dict(COMMITS)
        same = all(theirs == COMMITS for theirs in ranks.gather([COMMITS]))
        require(same, "A model changed on the hub while the ranks were loading it. Start again.")
        HELD_OPEN.close()  # an earlier run in this process may have failed
        if ranks.rank() == 0:
            with files.writing(self.folder):
                HELD_OPEN.enter_context(lock(self.folder, self.record.config["script"]))
            self.record.check_unchanged()
            require(self.record.previous or not holds_work(self.folder), f"{self.folder} now holds another run.")
        ranks.barrier()
        self._start_sample = sample_weights([*policy.model.parameters()]) if self.export_dtype else None
        state = self._load()
        done = state["step"]
        self._saved, self._saved_at, self._first = done, time.monotonic(), done + 1
        self._skipped = state.get("skipped", 0)  # how many of the latest steps had no finite gradient
        FINITE_GRADIENTS.clear()
        # The state after the last step that was not skipped, if this process has seen it.
        self._sound = None if self._skipped else self._state(done) | {"journals": state["journals"]}
        HELD_OPEN.enter_context(interrupts.listening(announce=ranks.rank() == 0))
        HELD_OPEN.enter_context(register_optimizer_step_pre_hook(lambda *_: interrupts.forbid()))
        self._open(done, state)
        return done

    def _load(self) -> dict[str, Any]:
        """Fill the policy, the optimizer and the carried values from the newest checkpoint. Returns its state."""
        folder, state = checkpoints.newest(self.folder / "checkpoints") or (None, {"step": 0, "journals": {}})
        done = state["step"]
        same = len(set(ranks.gather([done]))) == 1
        require(same, f"The ranks see different checkpoints in {self.folder}. All nodes must share --output-dir.")
        planned = self.record.previous.get("steps")
        if later := exports_after(self.folder, done, planned):
            cause = f"{later[0]} is newer than the last checkpoint, and a run with other flags cannot make it again."
            fix = f"Resume with the run's own flags, or first move the exports after step {done} elsewhere."
            require(not (self.record.changed or self.record.changed_files), f"{cause} {fix}")
        if not folder:
            lost = (self.folder / "model").exists() and final_step(self.folder, planned) != 0
            require(not lost, f"{self.folder} holds a finished run without its checkpoints. Use another --output-dir.")
            return state
        fix = f"To evaluate its result, pass --model {self.folder / 'model'} --steps 0 without --resume."
        require(done <= self.steps, f"The run has finished {done} steps, more than --steps {self.steps}. {fix}")
        if self.record.other_rows:
            then = state["carried"].get("order", {}).get("size")
            today = getattr(self.carried.get("order"), "size", None)
            say(
                f"Warning: the data gave {then} rows when an earlier release made this run. It gives {today} now, and "
                "has another fingerprint. This release reads some rows differently, so it cannot tell whether the "
                "files have changed. The run continues with the current rows."
            )
        for name, fields in checkpoints.load(folder, self.policy, self.optimizer, self.modules).items():
            require(name in self.carried, f"Cannot resume: {folder} carries `{name}`, and this script does not.")
            for field, value in fields.items():
                object.__setattr__(self.carried[name], field, value)  # even if the dataclass is frozen
        say(f"Resuming after step {done}, from {folder}.")
        return state

    def _open(self, done: int, state: dict[str, Any]) -> None:
        """Find what is left to do. If there is anything, bring the logs back to step `done`."""
        ended = bool(self.record.previous) and done == self.steps
        evaluated = (done > 0 or ended) and last_evaluation(self.folder, done).get("step") == done
        due = not state.get("evaluated", True) or (bool(self._coverage) if ended else done == 0)
        exported = final_step(self.folder, self.record.previous.get("steps")) == done
        exported &= any(self.folder.glob("model/*.safetensors")) and not self.record.changed.keys() & EXPORT_FLAGS
        # Rank 0 decides, since it may change the files while another rank still reads them.
        self.evaluation_pending, self._has_final_export = ranks.gather([(due and not evaluated, ended and exported)])[0]
        only_exports = ended and not self.evaluation_pending
        self.record.continue_after(done, only_exports)
        exports = bool(self.steps or self.export_dtype or self.merge_lora) and not self._has_final_export
        if only_exports and not exports:
            say(f"The run has finished its {done} steps, so nothing is left to do.")
        elif ranks.rank() == 0:
            if exports:
                require_unedited(self.folder / "model")
                start_files.fetch(self.policy)
            with files.writing(self.folder):
                logs = Logs(self.folder, done, self.steps, state["journals"], evaluated, is_offline(self.record.config))
                self.logs = HELD_OPEN.enter_context(logs)
            if done == 0 and not ended:
                self._record_flags()
            if self.track:
                self.logs.track(self.record.config)

    def _record_flags(self) -> None:
        """A resume writes config.json with its first result. So flags that gave none are not taken for the run's."""
        if self.logs and not self._recorded:
            with files.writing(self.folder):
                self.record.write()
            self._recorded = True

    # --- Stopping -----------------------------------------------------------------------------------------------------

    def may_stop(self, after: int, evaluating: Meter | None = None) -> contextlib.AbstractContextManager[None]:
        """Let a signal or an error in the user's code end the enclosed work. The run then saves step `after` and exits.

        On entry, the weights and all carried state must be those of that step's end. Inside, change no weight or
        carried module. An evaluation passes the step's meter: the step is then logged, and a resume evaluates first.
        """
        return self._stoppable(after, evaluating, errors=(UserError,))

    def may_abandon(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Around a whole step. Until its first optimizer step, a signal ends it and saves the step before.

        That happens between two micro-batches, in `ranks.stop_if_interrupted`. Change carried modules only later.
        """
        return self._stoppable(step - 1, None, errors=())  # after an error, other ranks may be waiting for gradients

    @contextlib.contextmanager
    def _stoppable(self, after: int, evaluating: Meter | None, errors: tuple[type[Exception], ...]) -> Iterator[None]:
        """A rank that is alone has no other to tell, so it saves after any error."""
        state = self._state(after) if after > self._saved else None
        caught = (Interrupted, *(errors if ranks.world_size() > 1 else [Exception]))
        with interrupts.permitted():
            try:
                yield
                ranks.stop_if_one_left()  # the last chance to learn that another rank was interrupted
                return
            except caught as error:
                if not interrupts.is_permitted():  # the weights have changed, or an inner block has saved the run
                    raise
                cause = error
        interrupts.forbid()
        if not getattr(cause, "shared", False):
            ranks.announce_leaving()
        if evaluating and after >= self._first:
            self.log(after, evaluating)
        if state:
            self._save(state | {"journals": self._journal_sizes(), "evaluated": not evaluating})
        self._exit(cause)

    def stop_if_asked(self, after: int) -> None:
        """If a signal has reached any rank, save step `after` and exit."""
        if any(ranks.gather([interrupts.received])):
            self.save_checkpoint(after)
            self._exit()

    def stop_if_diverged(self, step: int) -> None:
        """Fail if the last three steps were all skipped. They changed no weight, so the step before them is saved."""
        self._count_skipped()
        if not self._skipped:
            self._sound = self._state(step)
        if self._skipped < MAX_SKIPPED_STEPS:
            return
        if self._sound:
            self._go_back(self._sound)
        self._diverged(step, f"its gradient was not finite in {self._skipped} steps in a row")

    def _count_skipped(self) -> None:
        if FINITE_GRADIENTS:
            self._skipped = 0 if any(FINITE_GRADIENTS) else self._skipped + 1
            FINITE_GRADIENTS.clear()

    def _go_back(self, state: dict[str, Any]) -> None:
        """Save that state, and remove what later steps wrote, so that a resume starts from it."""
        saved = ranks.gather([checkpoints.step_folders(self.folder / "checkpoints")])[0]
        self._saved = max((number for number in saved if number <= state["step"]), default=0)
        self._save(state, rescue=False)
        for name in ("checkpoints", "models") if ranks.rank() == 0 else ():
            for number, path in checkpoints.step_folders(self.folder / name).items():
                if number > state["step"] and (name == "checkpoints" or not manifest.foreign_files(path)):
                    files.remove(path)

    def _require_finite_weights(self, step: int) -> None:
        weights = checkpoints.trainable(self.policy).values()
        finite = all((x.to_local() if isinstance(x, DTensor) else x).isfinite().all() for x in weights)
        if step and not all(ranks.gather([finite])):
            self._diverged(step, "its weights are not finite")

    def _diverged(self, step: int, cause: str) -> NoReturn:
        self.record.config["diverged_at"], self._recorded = step, False
        self._record_flags()
        ranks.barrier()
        kept = next(iter(checkpoints.step_folders(self.folder / "checkpoints").values()), "none")
        fix = "Lower --learning-rate, or look for a reward or a loss term that is very large."
        raise UserError(f"The run has diverged at step {step}: {cause}. Its last checkpoint is {kept}. {fix}")

    def _exit(self, cause: BaseException | None = None) -> NoReturn:
        signal = max(ranks.gather([interrupts.received]))
        say(f"Stopped after step {self._saved}. To continue, add --resume --output-dir {self.folder}")
        if isinstance(cause, Exception):
            raise cause
        ranks.barrier()  # if another rank has an error to report, this waits until that rank has left
        sys.exit(128 + signal)

    # --- Logs, checkpoints and exports --------------------------------------------------------------------------------

    @contextlib.contextmanager
    def trace(self, step: int) -> Iterator[None]:
        """With --profile, write a trace of this process's second step. The first is not typical."""
        if not self.profile or step != min(self._first + 1, self.steps):
            yield
            return
        with torch.profiler.profile() as profiler:
            yield
        with files.writing(self.folder):
            profiler.export_chrome_trace(str(self.folder / f"trace-rank{ranks.rank()}.json"))

    def log(self, step: int, meter: Meter) -> None:
        """Write the step's metrics and some completions, or all under --save-rollouts. Warn of a broken run."""
        trained = step >= self._first  # or else it was only evaluated
        for order in self.carried.values():
            if isinstance(order, Order) and trained:
                meter.set({"epoch": order.position / order.size})
        metrics = meter.result()
        if metrics.get("sampler_gap", 0) > MAX_SAMPLER_GAP[self.policy.dtype]:
            self._say_once(SAMPLER_GAP_WARNING)
        if self.logs and (trained or meter.held_out or meter.values):
            self._record_flags()
            with files.writing(self.folder):
                for name, episodes in ("rollouts.jsonl", meter.episodes), ("eval_rollouts.jsonl", meter.held_out):
                    if self.save_rollouts and episodes:
                        self.logs.write_rollouts(step, episodes, self.policy.tokenizer.fingerprint, name)
                self.logs.write_samples(step, meter, keep_all=self.save_rollouts)
                self.logs.write(step, metrics, meter.episodes, meter.held_out)
        if trained:
            self._stalls.add_step(meter.episodes, idle=meter.idle or metrics.get("grad_norm") == 0)
        if step == self._first:  # fail now, and not at the first save, if a carried value cannot be saved
            checkpoints.carried_aside(self._carried_fields())

    def minutes_since_checkpoint(self) -> float:
        """The minutes since the last checkpoint, or since the start. Rank 0's clock is used, so all ranks agree."""
        return ranks.gather([time.monotonic() - self._saved_at])[0] / 60

    def save_checkpoint(self, step: int) -> None:
        """Write checkpoints/step-N, and then delete all but the newest --keep-checkpoints. Log the step first."""
        self._save(self._state(step))

    def _journal_sizes(self) -> dict[str, int]:
        return self.logs.sizes() if self.logs else {}

    def _state(self, step: int) -> dict[str, Any]:
        """All that a checkpoint holds beside its tensors, as it is now."""
        self._count_skipped()
        state = {"step": step, "journals": self._journal_sizes(), "carried": copy.deepcopy(self._carried_fields())}
        return state | {"evaluated": True, "skipped": self._skipped}

    def _save(self, state: dict[str, Any], rescue: bool = True) -> None:
        """With `rescue`, a failed write is followed by an export, which takes a third of the disk space."""
        step = state["step"]
        if step <= self._saved:
            return
        self._require_finite_weights(step)
        self._record_flags()
        if self.logs:
            with files.writing(self.folder):
                self.logs.sync()
        try:
            checkpoints.save(self.folder / "checkpoints", self.policy, self.optimizer, state, self.keep, self.modules)
        except UserError as error:
            result = f"Step {step} has no checkpoint"
            with contextlib.suppress(UserError):
                if rescue:
                    folder = self._export(step, final=step == self.steps)
                    result += f", so its optimizer state is missing. Its model is exported to {folder}"
            raise UserError(f"{error}\n{result}.") from None
        self._saved, self._saved_at = step, time.monotonic()

    def _carried_fields(self) -> dict[str, dict[str, Any]]:
        return {name: values.fields_of(name, value) for name, value in self.carried.items()}

    def export(self, step: int, final: bool = False) -> None:
        """Write the policy to models/step-N, or if `final` to model/. If that fails, save a checkpoint of the step."""
        exists = self._has_final_export if final else self._export_folder(step).exists()
        if step < self._first and ranks.gather([exists])[0]:
            self._exported = final
            return
        self._require_finite_weights(step)
        try:
            self._export(step, final)
        except UserError as error:
            self._save(self._state(step), rescue=False)
            fix = f"To export it and continue, add --resume --output-dir {self.folder}"
            raise UserError(f"{error}\nStep {step} is saved. {fix}") from None
        self._exported = final

    def _export_folder(self, step: int) -> Path:
        return self.folder / "models" / f"step-{step:06d}"

    def _export(self, step: int, final: bool) -> Path:
        folder = self.folder / "model" if final else self._export_folder(step)
        evaluation = last_evaluation(self.folder, step) if ranks.rank() == 0 else {}
        is_adapter = self.policy.save_adapter is not None and not self.merge_lora
        card = model_card(self.record, self.policy, is_adapter, step, evaluation, self._coverage)
        export(self.policy, folder, card, self.export_dtype or "float32", self.merge_lora, self._start_sample, step)
        self._record_flags()
        return folder

    def finish(self) -> None:
        """Close the logs, and show the held-out completions from before and after training."""
        HELD_OPEN.close()
        if self.logs:
            self.logs.show_samples()
        model = f", and the model is in {self.folder / 'model'}" if self._exported else ""
        say(f"\nThe metrics are in {self.folder}{model}")
