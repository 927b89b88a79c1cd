"""The lines that run only on CUDA. With a GPU, test_logprobs.py also runs the Triton kernels on it."""

import sys

import naive
import pytest
import torch
import transformers
from support import SCRIPTS, command, execute, metrics, torchrun

from common.probe import block_sparse_problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(launcher, script, flags):
    result = execute([*launcher, *command(script, **flags)])
    assert result.returncode == 0, result.stderr[-3000:]
    return metrics(flags["output_dir"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_sparse_attention(dtype):
    config = transformers.Qwen2Config(hidden_size=896, num_attention_heads=14, num_key_value_heads=2)
    assert block_sparse_problem(config, torch.device("cuda"), dtype) is None


@pytest.mark.parametrize("script", SCRIPTS)
def test_float32_gradient(small, script):
    flags = small(script, "qwen3")
    run([sys.executable], script, flags)
    naive.check_second_step(script, flags)


@pytest.mark.parametrize(
    "options", [{}, {"compile": True}, {"parallel": "fsdp"}, {"parallel": "fsdp", "cpu_offload": True}], ids=str
)
def test_bfloat16_on_every_gpu(small, options):
    flags = small("grpo", "qwen3", precision="bfloat16", **options)
    run(torchrun(torch.cuda.device_count()), "grpo", flags)
    rows = run(torchrun(torch.cuda.device_count()), "grpo", flags | {"resume": True, "steps": 3})
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["sampler_gap"] < 0.2 and row["grad_norm"] > 0 for row in rows)
