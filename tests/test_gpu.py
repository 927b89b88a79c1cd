"""The lines that run only on CUDA, each test in processes of its own."""

import os
import sys

import pytest
from support import ROOT, SCRIPTS, assert_naive_gradient, command, execute, torchrun

from benchmark.runs import metrics

GPUS = os.environ.get("PLAINRL_GPUS", "")
ON_GPU = {"CUDA_VISIBLE_DEVICES": GPUS, "PLAINRL_ON_GPU": "1", "TRITON_INTERPRET": "0"}
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def run(launcher, script, flags):
    result = execute([*launcher, *command(script, **flags)], ON_GPU)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "uses the plain attention kernel" not in result.stdout and "use plain torch" not in result.stdout
    return metrics(flags["output_dir"])


def test_triton_kernels():
    result = execute([sys.executable, "-m", "pytest", ROOT / "tests/test_logprobs.py"], ON_GPU)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("script", SCRIPTS)
def test_float32_gradient(small, script):
    flags = small(script, "qwen3")
    run([sys.executable], script, flags)
    assert_naive_gradient(script, flags)


@pytest.mark.parametrize(
    "options", [{}, {"compile": True}, {"parallel": "fsdp"}, {"parallel": "fsdp", "cpu_offload": True}], ids=str
)
def test_bfloat16_on_every_gpu(small, options):
    flags = small("grpo", "qwen3", precision="bfloat16", **options)
    run(torchrun(len(GPUS.split(","))), "grpo", flags)
    rows = run(torchrun(len(GPUS.split(","))), "grpo", flags | {"resume": True, "steps": 3})
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["sampler_gap"] < 0.2 and row["grad_norm"] > 0 for row in rows)
