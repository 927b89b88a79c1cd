"""SIGTERM and Ctrl-C ask a run to stop. Processes that it forks inherit neither that nor its lock."""

import os
import signal
from typing import IO, Any
from weakref import WeakSet

from common import interrupts, ranks

NUMBERS = (signal.SIGTERM, signal.SIGINT)
LOCKS: WeakSet[IO[str]] = WeakSet()
_originals: dict[signal.Signals, Any] = {}


def listen(run: Any) -> None:
    """Set `run.signal` when one comes."""

    def handle(number: int, _: object) -> None:
        if run.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not run.signal and ranks.rank() == 0:
            os.write(2, b"\nStopping: a checkpoint follows.\n")  # print is not safe in a handler
        run.signal = run.signal or number
        interrupts.on_signal()

    for number in NUMBERS:
        _originals.setdefault(number, signal.signal(number, handle))


def restore() -> None:
    while _originals:
        signal.signal(*_originals.popitem())


def _after_fork_in_child() -> None:
    restore()
    for lock in LOCKS:
        lock.close()  # the parent's copy goes on holding it
    _after_fork()


def _before_fork() -> None:
    """Or a child that is terminated at once would meet the signal with the run's handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, NUMBERS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, NUMBERS)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
