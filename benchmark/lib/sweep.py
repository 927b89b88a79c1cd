"""Run jobs on this machine, several at a time, each command in a process of its own."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmark.lib.processes import as_main, fork
from common.errors import UserError


@dataclass(frozen=True)
class Job:
    name: str
    commands: Sequence[str]  # each starts with `python`, or with another program
    folder: Path  # it exists, and gets a log for each command
    threads: int = 1
    directory: Path = Path()  # where the commands are typed
    before: Callable[[], None] | None = None  # it may refuse the job


def _run(words: list[str], directory: Path, threads: int) -> float:
    os.chdir(directory)
    torch.set_num_threads(threads)
    if words[0] == "python":
        as_main(words[1:])
    else:
        subprocess.run(words, check=True)
    return time.process_time()


def execute(job: Job) -> float:
    """Returns the commands' CPU seconds."""
    if job.before:
        job.before()
    seconds = 0.0
    for number, command in enumerate(job.commands):
        log = job.folder.resolve() / f"command-{number}.log"
        ended = fork(partial(_run, shlex.split(command), job.directory, job.threads), log=log)
        if ended.returncode:
            raise UserError(f"{command}\nfailed with status {ended.returncode}. {log} ends:\n{ended.stdout[-1500:]}")
        seconds += ended.value or 0
    return seconds


def sweep(jobs: Sequence[Job], workers: int) -> Iterator[tuple[Job, float]]:
    """Yields each job that succeeds, with its CPU seconds. The failures are raised together, at the end.

    On Ctrl-C or SIGTERM, the runs in progress are asked to stop, and have time to save.
    """
    pool, failures = ThreadPoolExecutor(workers), []
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        running = {pool.submit(execute, job): job for job in jobs}
        for ended in as_completed(running):
            if error := ended.exception():
                failures.append(str(error))
            else:
                yield running[ended], ended.result()
            print(f"{running[ended].name}: {'failed' if error else 'done'}", flush=True)
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            process.terminate()
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
        pool.shutdown()
    if failures:
        raise UserError("\n\n".join([*failures[:3], f"{len(failures)} of {len(jobs)} runs failed."]))
