"""Replay a decode step as a CUDA graph, if the model allows it.

A graph stores addresses, and the sampler's weights and cache are freed for training. So each rollout captures its own,
one for each batch size that occurs for enough steps.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.errors import brief
from common.kernels.trial import Trial, close

Step = Callable[[], Tensor]

LEAST_ROWS, ROW_STEP = 64, 128  # a smaller graph would save less than its capture costs
LEAST_INPUT = 2**18
PATIENCE = 32  # a capture costs many steps, so a larger graph serves this many before a smaller one is captured


def padded_rows(rows: int) -> int:
    """Round a small batch up to a power of two, since reading the weights dominates its cost. Pad a large one less."""
    return max(LEAST_ROWS, 1 << (rows - 1).bit_length()) if rows <= ROW_STEP else rows + -rows % ROW_STEP


def _pinned(x: Tensor) -> Tensor:
    return x.pin_memory() if torch.cuda.is_available() else x


def upload(x: Tensor, device: torch.device) -> Tensor:
    """A copy for which the host does not wait."""
    return _pinned(x).to(device, non_blocking=True)


@contextmanager
def _no_host_reads() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _capture(step: Step, pool: Any) -> Step:
    graph = torch.cuda.CUDAGraph()
    capturing = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")
    # The outer context restores the stream, which torch.cuda.graph does not do after a failure.
    with torch.cuda.stream(torch.cuda.current_stream()), capturing:
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def replayable(step: Step, trial: Trial, pool: Any = None) -> Step:
    """A faster `step`, or else `step` itself. It must be safe to run twice, and find its inputs in fixed tensors."""
    if not trial.passing:
        return step
    expected = step()  # also compiles and warms up
    try:
        if not trial.checked:
            # A capture that fails can corrupt the allocator, so find the usual cause first, in an ordinary call.
            # Dynamic and longrope rotary embeddings read the device from the host, as does grouped_mm before sm_90.
            with _no_host_reads():
                step()
        replay = _capture(step, pool)
        if not close([replay()], [expected]):
            raise RuntimeError("its replay differs from the plain step")
    except RuntimeError as error:
        trial.fail(f"the capture failed: {brief(error, 100)}")
        return step
    trial.checked.add("a capture")
    return replay


class Graphs:
    """Graphs that share their working memory and one input. A result lasts until the next run."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        self.trial, self.input = trial, torch.empty(0, dtype=torch.long, device=device)
        self.steps: dict[int, Step] = {}
        self.wanted: Counter[int] = Counter()  # how many steps each batch size has had
        self.pool: Any = None

    def rows_for(self, live: int) -> int:
        """The batch size to run for this many live rows."""
        rows = padded_rows(live)
        self.wanted[rows] += 1
        larger = [size for size in self.steps if size >= rows]
        return min(larger) if larger and self.wanted[rows] <= PATIENCE else rows

    def run(self, rows: int, step: Callable[[Tensor], Tensor], table: Tensor) -> Tensor:
        """`step` on a tensor that begins with `table`. It must do the same whenever `rows` is the same."""
        if len(table) > len(self.input):
            self.steps.clear()
            self.pool = torch.cuda.graph_pool_handle()
            self.input = self.input.new_empty(max(LEAST_INPUT, 2 * len(table)))
        self.input[: len(table)].copy_(_pinned(table), non_blocking=True)
        if rows not in self.steps:
            self.steps[rows] = replayable(partial(step, self.input), self.trial, self.pool)
        return self.steps[rows]()
