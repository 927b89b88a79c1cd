"""Give up a step's sampling and scoring when a signal has come. `Run.step` catches it, and saves the step before."""

import _thread
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """`shared` if the other ranks have heard of it. Until then this one must enter no collective but `ranks.gather`."""

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared


wanted: Callable[[], bool] = bool  # the run's answer, during a step
_anywhere = False


def check() -> None:
    """Call it only where the ranks' next collective is `ranks.gather`."""
    if wanted():
        raise Interrupted


@contextmanager
def anywhere() -> Iterator[None]:
    """Around code that may never return."""
    global _anywhere
    check()
    before, _anywhere = _anywhere, True
    try:
        yield
    finally:
        _anywhere = before
    check()  # the code may have swallowed the interruption, and then its results are not to be trusted


def _insist() -> None:
    """Code may block again as it unwinds, as a pool of threads does."""
    time.sleep(1)
    if _anywhere:
        os.kill(os.getpid(), signal.SIGTERM)


def on_signal() -> None:
    if _anywhere and wanted():
        _thread.start_new_thread(_insist, ())  # `threading` takes locks, which a handler must not
        raise Interrupted
