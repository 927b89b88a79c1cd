"""Attention over pages in Triton, C and torch, against float64; and the sampler's kernels as a GPU would get them."""

import json
import sys
from importlib import import_module

import pytest
import torch
from support import ROOT, execute

from benchmark.gpu.pages import Pages
from common.fast import paged

OPTIONS = [{}, {"cap": 1.5}, {"window": 17}, {"window": 1, "sinks": True}, {"cap": 3.0, "window": 40, "sinks": True}]


@pytest.fixture(params=["triton", "c", "torch"])
def attend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        return import_module("common.fast.triton.paged").attend
    return paged.attend if request.param == "c" else paged.reference


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_caps_windows_and_sinks(attend, options):
    assert Pages([1, 150], heads=2, group=3, size=16).error(attend, torch.float32, **options) < 1e-5


@pytest.mark.parametrize(("heads", "group", "size", "value_size"), [(1, 1, 8, 8), (1, 20, 24, 24), (3, 1, 40, 6)])
def test_shapes_that_fill_no_block(attend, heads, group, size, value_size):
    assert Pages([15, 16, 17, 33], heads, group, size, value_size).error(attend, torch.float32) < 1e-5


def test_scores_stay_float32_over_bfloat16_keys(attend):
    pages = Pages([90], heads=1, group=4, size=64)
    for x in (pages.k[0], pages.cache[0]):
        x += 30  # as Qwen2's key biases do. Scores rounded to bfloat16 would be a tenth off
    assert pages.error(attend, torch.bfloat16) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype"), [(89, "bfloat16"), (90, "bfloat16"), (89, "float32")])
def test_the_kernels_fit_gpus_and_do_not_spill_in_bfloat16(architecture, dtype):
    pytest.importorskip("triton")
    command = [sys.executable, ROOT / "tests/kernels/compile_for_gpus.py", str(architecture), dtype]
    result = execute(command, {"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(kernels) == 6 * 3 + 3
    assert max(kernel["shared"] for kernel in kernels) <= {89: 99, 90: 227}[architecture] * 1024
    if dtype == "bfloat16":
        assert all(kernel["pipelined"] for kernel in kernels if kernel["kernel"] == "attend_kernel")
        assert [kernel for kernel in kernels if kernel["spilled"]] == []
