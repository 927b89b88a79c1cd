"""A run's folder. The script's `main` says when to log, save, export and stop, and `Run` does it."""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common import interrupts, ranks
from common.console import say
from common.errors import UserError, import_extra, require
from common.models import commits
from common.policy import Policy
from common.run import checkpoints, files, start_files
from common.run.code import launched
from common.run.export import sample_weights
from common.run.folder import holds_work, lock, require_unedited
from common.run.logs import Logs
from common.run.metrics import Meter
from common.run.offline import is_offline
from common.run.record import Record, model_fingerprints
from common.run.reporter import Reporter
from common.run.resuming import Remaining, Training, load_newest, remaining
from common.run.saving import Exporter, Saver, State
from common.run.stopping import Stopper

# The lock, logs and signal handlers of this process's run. `launch` closes them too, however `main` ends.
HELD_OPEN = contextlib.ExitStack()


class Run:
    """Every rank must call every method. `args` goes to config.json, and the keywords are flags of the same names."""

    # These exist from `start` on.
    evaluation_pending: bool
    _reporter: Reporter
    _saver: Saver
    _stopper: Stopper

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
        self.steps, self.keep = steps, keep_checkpoints
        self.export_dtype, self.merge_lora = export_dtype, merge_lora
        self.save_rollouts, self.track, self.profile = save_rollouts, track, profile
        HELD_OPEN.close()  # an earlier run in this process may have failed
        HELD_OPEN.callback(commits.forget)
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
        self._has_final_export, self._coverage = False, ""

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
        modules = {name: x for name, x in carried.items() if isinstance(x, nn.Module)}
        others = {name: x for name, x in carried.items() if x is not None and name not in modules}
        training = Training(policy, optimizer, modules, others)
        if set(policy.moving_references) - set(modules.values()):
            say("Warning: a resume will reset the moving reference. Pass it to `run.start` to save it.")
        if policy.settings.longest - 1 > policy.budget:
            say(f"An episode longer than --micro-batch-tokens {policy.budget} will get its own micro-batch.")
        self._claim_folder(policy)
        start_sample = sample_weights([*policy.model.parameters()]) if self.export_dtype else None
        state = load_newest(self.record, training, self.steps)
        training.carried_fields()  # refuses what is no dataclass, before anything is written
        HELD_OPEN.enter_context(interrupts.listening(announce=ranks.rank() == 0))
        HELD_OPEN.enter_context(register_optimizer_step_pre_hook(lambda *_: interrupts.forbid()))

        done, left = state["step"], remaining(self.record, state, self.steps, bool(self._coverage))
        self.evaluation_pending, self._has_final_export = left.evaluation_pending, left.has_final_export
        logs = self._open_logs(policy, state, left)
        self._reporter = Reporter(self.record, training, logs, done, self.steps, self.save_rollouts)
        exporter = Exporter(self._reporter, self.export_dtype, self.merge_lora, start_sample, self._coverage)
        self._saver = Saver(training, exporter, state, self.steps, self.keep)
        self._stopper = Stopper(self._saver, state)
        if done == 0 and not left.ended:
            self._reporter.record_flags()
        if logs and self.track:
            logs.track(self.record.config)
        return done

    def _claim_folder(self, policy: Policy) -> None:
        self.identify(**model_fingerprints(policy))
        self.record.config["commits"] = mine = commits.in_use()
        same = all(theirs == mine for theirs in ranks.gather([mine]))
        require(same, "A model changed on the hub while the ranks were loading it. Start again.")
        if ranks.rank() == 0:
            with files.writing(self.folder):
                HELD_OPEN.enter_context(lock(self.folder, self.record.config["script"]))
            self.record.check_unchanged()
            require(self.record.previous or not holds_work(self.folder), f"{self.folder} now holds another run.")
        ranks.barrier()

    def _open_logs(self, policy: Policy, state: State, left: Remaining) -> Logs | None:
        """On rank 0, if anything is left to do, bring the logs back to the checkpoint's step."""
        done, only_exports = state["step"], left.ended and not left.evaluation_pending
        self.record.continue_after(done, only_exports)
        exports = bool(self.steps or self.export_dtype or self.merge_lora) and not left.has_final_export
        if only_exports and not exports:
            say(f"The run has finished its {done} steps, so nothing is left to do.")
            return None
        if ranks.rank() != 0:
            return None
        if exports:
            require_unedited(self.folder / "model")
            start_files.fetch(policy)
        with files.writing(self.folder):
            logs = Logs(
                self.folder, done, self.steps, state["journals"], left.evaluated, is_offline(self.record.config)
            )
            return HELD_OPEN.enter_context(logs)

    # --- Stopping -----------------------------------------------------------------------------------------------------

    def may_stop(self, after: int, evaluating: Meter | None = None) -> contextlib.AbstractContextManager[None]:
        """Let a signal or an error in the user's code end the enclosed work. The run then saves step `after` and exits.

        On entry, the weights and all carried state must be those of that step's end. Inside, change no weight or
        carried module. An evaluation passes the step's meter: the step is then logged, and a resume evaluates first.
        """
        return self._stopper.stoppable(after, evaluating, errors=(UserError,))

    def may_abandon(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Around a whole step. Until its first optimizer step, a signal ends it and saves the step before.

        That happens between two micro-batches, in `ranks.stop_if_interrupted`. Change carried modules only later.
        """
        return self._stopper.stoppable(
            step - 1, None, errors=()
        )  # after an error, other ranks may be waiting for gradients

    def stop_if_asked(self, after: int) -> None:
        """If a signal has reached any rank, save step `after` and exit."""
        self._stopper.stop_if_asked(after)

    def stop_if_diverged(self, step: int) -> None:
        """Fail if the last three steps were all skipped. They changed no weight, so the step before them is saved."""
        self._stopper.stop_if_diverged(step)

    # --- Logs, checkpoints and exports --------------------------------------------------------------------------------

    @contextlib.contextmanager
    def trace(self, step: int) -> Iterator[None]:
        """With --profile, write a trace of this process's second step. The first is not typical."""
        if not self.profile or step != min(self._reporter.first + 1, self.steps):
            yield
            return
        with torch.profiler.profile() as profiler:
            yield
        with files.writing(self.folder):
            profiler.export_chrome_trace(str(self.folder / f"trace-rank{ranks.rank()}.json"))

    def log(self, step: int, meter: Meter) -> None:
        """Write the step's metrics and some completions, or all under --save-rollouts. Warn of a broken run."""
        self._reporter.log(step, meter)
        if step == self._reporter.first:  # fail now, and not at the first save, if a carried value cannot be saved
            checkpoints.carried_aside(self._saver.training.carried_fields())

    def minutes_since_checkpoint(self) -> float:
        """The minutes since the last checkpoint, or since the start. Rank 0's clock is used, so all ranks agree."""
        return ranks.gather([self._saver.seconds_since_saving()])[0] / 60

    def save_checkpoint(self, step: int) -> None:
        """Write checkpoints/step-N, and then delete all but the newest --keep-checkpoints. Log the step first."""
        self._saver.save(self._saver.state(step))

    def export(self, step: int, final: bool = False) -> None:
        """Write the policy to models/step-N, or if `final` to model/. If that fails, save a checkpoint of the step."""
        exists = self._has_final_export if final else self._saver.exporter.folder(step, final).exists()
        if not (step < self._reporter.first and ranks.gather([exists])[0]):
            self._saver.export(step, final)
        self._has_final_export |= final

    def finish(self) -> None:
        """Close the logs, and show the held-out completions from before and after training."""
        HELD_OPEN.close()
        if self._reporter.logs:
            self._reporter.logs.show_samples()
        model = f", and the model is in {self.folder / 'model'}" if self._has_final_export else ""
        say(f"\nThe metrics are in {self.folder}{model}")
