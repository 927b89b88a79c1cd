"""`--compile`: the same results, and few recompilations."""

from functools import partial

import pytest
import torch
from support import assert_naive_gradient, assert_same_gradient
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor

from benchmark.lab.runs import gradient, rollouts, train
from benchmark.lib import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def test_recompilations_are_bounded(small, monkeypatch):
    layers = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=layers))
    options = {"steps": 5, "prompts_per_step": 3, "max_new_tokens": 24, "sample_rows": 4, "micro_batch_tokens": 90}
    compiled, plain = (train("grpo", **small("grpo", compile=on, **options)) for on in (True, False))
    assert 1 <= layers.frame_count <= 16
    assert rollouts(compiled, 1) == rollouts(plain, 1)
    assert_same_gradient(gradient(compiled, 1), gradient(plain, 1))


@inductor.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": True})  # the headers of vector code are slow to compile
def test_generated_code_gives_the_same_run(small, tmp_path):
    options = {"model": tiny.build("llama", tmp_path, num_hidden_layers=1), "kl_coef": 0.0, "steps": 1}
    compiled, plain = (train("grpo", **small("grpo", compile=on, **options)) for on in (True, False))
    assert rollouts(compiled) == rollouts(plain)
    assert_same_gradient(gradient(compiled, 1), gradient(plain, 1))


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {"train_layers": 1, "value_layers": 1}], ids=str)
def test_compiled_layers_with_checkpointing_and_references_that_share_them(small, tmp_path, monkeypatch, options):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    if "lora_rank" in options:  # each adapted projection is traced, so have one
        options = options | {"lora_targets": ("v_proj",), "model": tiny.build("llama", tmp_path, num_hidden_layers=1)}
    flags = small("ppo", compile=True, activation_checkpointing=True, prompts_per_step=2, **options)
    train("ppo", **flags)
    assert_naive_gradient("ppo", flags)
