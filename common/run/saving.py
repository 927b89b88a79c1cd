"""Write the checkpoints and the exports of a run in progress. If one kind fails, the other keeps the step."""

import contextlib
import copy
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor

from common import ranks
from common.errors import UserError
from common.models import manifest
from common.run import checkpoints, files
from common.run.card import model_card
from common.run.export import export
from common.run.logs import last_evaluation
from common.run.metrics import FINITE_GRADIENTS
from common.run.reporter import Reporter
from common.run.resuming import Training

State = dict[str, Any]  # all that a checkpoint holds beside its tensors


@dataclass(frozen=True)
class Exporter:
    reporter: Reporter
    dtype: str | None
    merge_lora: bool
    start_sample: Tensor | None  # of the starting weights, to tell how much rounding loses
    coverage: str  # of the evaluation, for the model card

    def folder(self, step: int, final: bool) -> Path:
        return self.reporter.record.folder / ("model" if final else f"models/step-{step:06d}")

    def write(self, step: int, final: bool) -> Path:
        record, policy, folder = self.reporter.record, self.reporter.policy, self.folder(step, final)
        evaluation = last_evaluation(record.folder, step) if ranks.rank() == 0 else {}
        is_adapter = policy.save_adapter is not None and not self.merge_lora
        card = model_card(record, policy, is_adapter, step, evaluation, self.coverage)
        export(policy, folder, card, self.dtype or "float32", self.merge_lora, self.start_sample, step)
        self.reporter.record_flags()
        return folder


class Saver:
    def __init__(self, training: Training, exporter: Exporter, loaded: State, steps: int, keep: int) -> None:
        self.training, self.exporter, self.reporter = training, exporter, exporter.reporter
        self.folder, self.steps, self.keep = self.reporter.record.folder, steps, keep
        self.saved, self._saved_at = loaded["step"], time.monotonic()  # the newest checkpoint's step, and its time
        self._skipped = loaded.get("skipped", 0)
        FINITE_GRADIENTS.clear()

    def seconds_since_saving(self) -> float:
        return time.monotonic() - self._saved_at

    def skipped_steps(self) -> int:
        """How many of the latest steps had no finite gradient."""
        if FINITE_GRADIENTS:
            self._skipped = 0 if any(FINITE_GRADIENTS) else self._skipped + 1
            FINITE_GRADIENTS.clear()
        return self._skipped

    def state(self, step: int) -> State:
        """A copy, as it is now."""
        carried, journals = copy.deepcopy(self.training.carried_fields()), self.reporter.journal_sizes()
        return dict(step=step, journals=journals, carried=carried, evaluated=True, skipped=self.skipped_steps())

    def save(self, state: State, rescue: bool = True) -> None:
        """With `rescue`, a failed write is followed by an export, which takes a third of the disk space."""
        step, training = state["step"], self.training
        if step <= self.saved:
            return
        self._require_finite_weights(step)
        self.reporter.sync()
        try:
            root = self.folder / "checkpoints"
            checkpoints.save(root, training.policy, training.optimizer, state, self.keep, training.modules)
        except UserError as error:
            result = f"Step {step} has no checkpoint"
            with contextlib.suppress(UserError):
                if rescue:
                    folder = self.exporter.write(step, final=step == self.steps)
                    result += f", so its optimizer state is missing. Its model is exported to {folder}"
            raise UserError(f"{error}\n{result}.") from None
        self.saved, self._saved_at = step, time.monotonic()

    def export(self, step: int, final: bool) -> None:
        self._require_finite_weights(step)
        try:
            self.exporter.write(step, final)
        except UserError as error:
            self.save(self.state(step), rescue=False)
            fix = f"To export it and continue, add --resume --output-dir {self.folder}"
            raise UserError(f"{error}\nStep {step} is saved. {fix}") from None

    def go_back(self, state: State) -> None:
        """Save that state, and remove what later steps wrote, so that a resume starts from it."""
        saved = ranks.gather([checkpoints.step_folders(self.folder / "checkpoints")])[0]
        self.saved = max((number for number in saved if number <= state["step"]), default=0)
        self.save(state, rescue=False)
        for name in ("checkpoints", "models") if ranks.rank() == 0 else ():
            for number, path in checkpoints.step_folders(self.folder / name).items():
                if number > state["step"] and (name == "checkpoints" or not manifest.foreign_files(path)):
                    files.remove(path)

    def _require_finite_weights(self, step: int) -> None:
        weights = checkpoints.trainable(self.training.policy).values()
        finite = all((x.to_local() if isinstance(x, DTensor) else x).isfinite().all() for x in weights)
        if step and not all(ranks.gather([finite])):
            self.fail_as_diverged(step, "its weights are not finite")

    def fail_as_diverged(self, step: int, cause: str) -> NoReturn:
        self.reporter.record.config["diverged_at"] = step
        self.reporter.record_flags(again=True)
        ranks.barrier()
        kept = next(iter(checkpoints.step_folders(self.folder / "checkpoints").values()), "none")
        fix = "Lower --learning-rate, or look for a reward or a loss term that is very large."
        raise UserError(f"The run has diverged at step {step}: {cause}. Its last checkpoint is {kept}. {fix}")
