"""What the server of processes.py does once for all its forks."""

import gc

import peft  # noqa: F401
import processes  # noqa: F401

from common.fast.cpu import native

native.library()
gc.freeze()
gc.set_threshold(100_000)
