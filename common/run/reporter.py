"""Report a run's steps, and warn of a broken run."""

from functools import cache

import torch

from common.console import say
from common.data.prompts import Order
from common.run import files
from common.run.logs import Logs
from common.run.metrics import Meter
from common.run.record import Record
from common.run.resuming import Training
from common.run.stalls import Stalls

# Rounding alone gives a sampler_gap under 1e-4 in float32, and of 0.026 on SmolLM2-135M in bfloat16.
MAX_SAMPLER_GAP = {torch.float32: 0.01, torch.bfloat16: 0.25}
SAMPLER_GAP_WARNING = (
    "Warning: sampler_gap is far above what rounding explains, so the tokens were not sampled from the model that is "
    "trained on them. Usually the sampler has missed a change to the policy, such as a hook or a swapped module, or "
    "`sample` changes the logits and training does not. Try --no-fast-path. A large gap is normal if the script "
    "changes sampling on purpose, or trains on episodes from earlier steps."
)


class Reporter:
    """Every rank has one. Only rank 0 has `logs`, and only if there is work to do."""

    def __init__(
        self, record: Record, training: Training, logs: Logs | None, done: int, steps: int, save_rollouts: bool
    ) -> None:
        self.record, self.policy, self.logs, self.save_rollouts = record, training.policy, logs, save_rollouts
        self.first = done + 1  # the first step that this process trains
        self._orders = [value for value in training.carried.values() if isinstance(value, Order)]
        self._say_once, self._stalls, self._recorded = cache(say), Stalls(steps), False

    def record_flags(self, again: bool = False) -> None:
        """A resume writes config.json with its first result. So flags that gave none are not taken for the run's."""
        if self.logs and (again or not self._recorded):
            with files.writing(self.record.folder):
                self.record.write()
            self._recorded = True

    def log(self, step: int, meter: Meter) -> None:
        trained = step >= self.first  # or else it was only evaluated
        for order in self._orders if trained else ():
            meter.set({"epoch": order.position / order.size})
        metrics = meter.result()
        if metrics.get("sampler_gap", 0) > MAX_SAMPLER_GAP[self.policy.dtype]:
            self._say_once(SAMPLER_GAP_WARNING)
        if self.logs and (trained or meter.held_out or meter.values):
            self.record_flags()
            with files.writing(self.record.folder):
                for name, episodes in ("rollouts.jsonl", meter.episodes), ("eval_rollouts.jsonl", meter.held_out):
                    if self.save_rollouts and episodes:
                        self.logs.write_rollouts(step, episodes, self.policy.tokenizer.fingerprint, name)
                self.logs.write_samples(step, meter, keep_all=self.save_rollouts)
                self.logs.write(step, metrics, meter.episodes, meter.held_out)
        if trained:
            self._stalls.add_step(meter.episodes, idle=meter.idle or metrics.get("grad_norm") == 0)

    def journal_sizes(self) -> dict[str, int]:
        return self.logs.sizes() if self.logs else {}

    def sync(self) -> None:
        """Before a checkpoint, so that all that it refers to is on the disk."""
        self.record_flags()
        if self.logs:
            with files.writing(self.record.folder):
                self.logs.sync()
