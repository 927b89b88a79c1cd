"""End a run early, with a checkpoint: on a signal, on an error in the user's code, or when it diverges."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from common import interrupts, ranks
from common.console import say
from common.interrupts import Interrupted
from common.run.metrics import Meter
from common.run.saving import Saver, State

MAX_SKIPPED_STEPS = 3  # in a row, for a gradient that is not finite


class Stopper:
    def __init__(self, saver: Saver, loaded: State) -> None:
        self.saver, self.reporter = saver, saver.reporter
        self._sound: State | None = None  # after the last step that was not skipped, if this process has seen it
        if not saver.skipped_steps():
            self._sound = saver.state(loaded["step"]) | {"journals": loaded["journals"]}

    @contextmanager
    def stoppable(self, after: int, evaluating: Meter | None, errors: tuple[type[Exception], ...]) -> Iterator[None]:
        """A rank that is alone has no other to tell, so it saves after any error, and not only these."""
        state = self.saver.state(after) if after > self.saver.saved else None
        caught = (Interrupted, *(errors if ranks.world_size() > 1 else [Exception]))
        with interrupts.permitted():
            try:
                yield
                ranks.stop_if_one_left()
                return
            except caught as error:
                if not interrupts.is_permitted():  # the weights have changed, or an inner block has saved the run
                    raise
                cause = error
        interrupts.forbid()
        if not getattr(cause, "shared", False):
            ranks.announce_leaving()
        if evaluating and after >= self.reporter.first:
            self.reporter.log(after, evaluating)
        if state:
            self.saver.save(state | {"journals": self.reporter.journal_sizes(), "evaluated": not evaluating})
        self._exit(cause)

    def stop_if_asked(self, after: int) -> None:
        if any(ranks.gather([interrupts.received])):
            self.saver.save(self.saver.state(after))
            self._exit()

    def stop_if_diverged(self, step: int) -> None:
        skipped = self.saver.skipped_steps()
        if not skipped:
            self._sound = self.saver.state(step)
        if skipped < MAX_SKIPPED_STEPS:
            return
        if self._sound:
            self.saver.go_back(self._sound)
        self.saver.fail_as_diverged(step, f"its gradient was not finite in {skipped} steps in a row")

    def _exit(self, cause: BaseException | None = None) -> NoReturn:
        signal = max(ranks.gather([interrupts.received]))
        say(f"Stopped after step {self.saver.saved}. To continue, add --resume --output-dir {self.saver.folder}")
        if isinstance(cause, Exception):
            raise cause
        ranks.barrier()  # if another rank has an error to report, this waits until that rank has left
        sys.exit(128 + signal)
