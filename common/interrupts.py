"""A signal or a closed output asks a run to stop. Sampling and scoring then raise Interrupted, and `Run` saves."""

import _thread
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from typing import Any, TextIO

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

received = 0  # the number of the first signal since `listening` began
_permitted = False
_anywhere = False
_original_handlers: dict[signal.Signals, Any] = {}


class Interrupted(BaseException):
    """`shared` is true if all ranks have raised it. Until then, the only safe collective is `ranks.gather`."""

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared


@contextmanager
def permitted() -> Iterator[None]:
    """Outside this block, a signal is only noted in `received`."""
    global _permitted
    before, _permitted = _permitted, True
    try:
        yield
    finally:
        _permitted = before


def is_permitted() -> bool:
    return _permitted


def forbid() -> None:
    """End the innermost `permitted` block early. User code runs on a single rank, so it cannot do that."""
    global _permitted
    _permitted = _permitted and _anywhere


def check() -> None:
    """Raise Interrupted if a signal has arrived. Call it only where the next collective is `ranks.gather`."""
    if received and _permitted:
        raise Interrupted


@contextmanager
def anywhere() -> Iterator[None]:
    """Let a signal interrupt the enclosed code at any line. Use it for code that may hang.

    Code that retries forever under a bare `except:` cannot be interrupted.
    """
    global _anywhere
    check()
    before, _anywhere = _anywhere, True
    try:
        yield
    finally:
        _anywhere = before
    check()  # the code may have caught Interrupted, and then its results cannot be trusted


def _signal_again() -> None:
    """Repeat the signal, because interrupted code may block again during its cleanup, as a thread pool does."""
    time.sleep(1)
    if _anywhere:
        os.kill(os.getpid(), signal.SIGTERM)


def _handle(announce: bool, number: int, _: object) -> None:
    global received
    if received == number == signal.SIGINT:
        raise KeyboardInterrupt
    if announce and not received:
        with suppress(OSError):  # print is not safe in a handler
            os.write(2, b"\nStopping: saving a checkpoint first.\n")
    received = received or number
    if _anywhere and _permitted:
        _thread.start_new_thread(_signal_again, ())  # `threading` takes locks, which a handler must not
        raise Interrupted


class _Output:
    """Standard output or error. Once its terminal or pipe has closed, it drops all text and asks the run to stop."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _attempt(self, method: Callable[..., Any], *text: str) -> None:
        global received
        try:
            method(*text)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            received = received or signal.SIGPIPE

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)


@contextmanager
def listening(announce: bool) -> Iterator[None]:
    global received
    received = 0
    _protect_children()
    for number in SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            _original_handlers.setdefault(number, signal.signal(number, partial(_handle, announce)))
    try:
        with redirect_stdout(_Output(sys.stdout)), redirect_stderr(_Output(sys.stderr)):  # type: ignore[type-var]
            yield
    finally:
        stop_listening()


def stop_listening() -> None:
    while _original_handlers:
        signal.signal(*_original_handlers.popitem())


@cache
def _protect_children() -> None:
    """Restore the original signal handlers in forked child processes. Signals are blocked during the fork."""
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, SIGNALS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, SIGNALS)
    os.register_at_fork(after_in_child=stop_listening)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
