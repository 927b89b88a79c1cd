"""Replay a decode step as a CUDA graph, if the model allows it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor, nn

from common.console import say
from common.errors import brief

Step = Callable[[], Tensor]

REFUSED: WeakSet[nn.Module] = WeakSet()  # models that are not tried again


@contextmanager
def _no_host_reads() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _capture(step: Step) -> Step:
    # A capture that fails can corrupt the allocator, so find the usual cause first, in an ordinary call.
    # Dynamic and longrope rotary embeddings read the device from the host, as does grouped_mm before sm_90.
    with _no_host_reads():
        expected = step()
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream, which torch.cuda.graph does not do after a failure.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    if not (replay() - expected).norm() <= 0.03 * expected.norm():
        raise RuntimeError("its replay differs from the plain step")
    return replay


def replayable(step: Step, model: nn.Module) -> Step:
    """A faster `step`, or else `step` itself. It must be safe to run twice, and find its inputs in fixed tensors."""
    if model in REFUSED:
        return step
    step()  # compiles and warms up
    try:
        return _capture(step)
    except RuntimeError as error:
        REFUSED.add(model)
        say(f"Sampling uses no CUDA graph, because the capture failed: {brief(error, 100)}")
        return step
