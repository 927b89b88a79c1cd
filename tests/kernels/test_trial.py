"""A kernel that is wrong, forward or backward, is found before it is used and costs one line."""

import warnings

import pytest
import torch
from support import assert_naive_gradient, load_policy

from benchmark.gpu import rehearsal
from benchmark.lab.runs import train
from common.fast import attention
from common.kernels import trial


@pytest.mark.parametrize("name", ["tile_stats", "tile_gradient"])
def test_a_wrong_log_probability_kernel(gpu, small, monkeypatch, capsys, name):
    from common.kernels import triton_logprobs as kernels

    right = getattr(kernels, name)
    monkeypatch.setattr(kernels, name, lambda *inputs: 3 * right(*inputs))
    train("gpo", **(flags := small("gpo", prompts_per_step=5)))
    assert capsys.readouterr().out.count("Log-probabilities use plain torch") == 1
    assert_naive_gradient("gpo", flags)


def wrong_gradient(q, *rest, **options):
    return rehearsal.flex_attention(3 * q - 2 * q.detach(), *rest, **options)


def dense(*inputs, **options):
    warnings.warn(
        "flex_attention called without torch.compile() - this will use an unfused implementation", stacklevel=1
    )
    return rehearsal.flex_attention(*inputs, **options)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(wrong_gradient, "it differs"), (dense, "flex_attention called without")]
)
def test_flex_attention_that_is_wrong_or_not_compiled(quick_gpu, small, monkeypatch, capsys, kernel, cause):
    monkeypatch.setattr(attention, "_compiled_flex", lambda: kernel)
    train("gpo", **(flags := small("gpo")))
    assert capsys.readouterr().out.count(f"plain kernel, which is slower, because FlexAttention failed: {cause}") == 1
    assert_naive_gradient("gpo", flags)


def test_the_start_up_check_computes_without_tf32_and_leaves_it_on(model):
    seen = set()
    torch.set_float32_matmul_precision("high")  # as NVIDIA's containers have it
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: seen.add(torch.get_float32_matmul_precision())
        ):
            assert load_policy(model(), longest=9).fast
        assert seen == {"highest"} and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("dtype", "refused"), [(torch.float32, True), (torch.bfloat16, False)])
def test_an_error_of_a_hundredth_is_rounding_only_in_bfloat16(dtype, refused):
    assert bool(trial.problem(lambda x: 1.01 * x, lambda x: x, torch.arange(9.0).to(dtype))) == refused
