"""What the padded path computes and holds."""

import pytest
import torch
from support import assert_naive_gradient, function, load_policy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import RecurrentGemmaConfig

import grpo
from benchmark.lab.runs import rollouts, train
from benchmark.lib import tiny
from benchmark.lib.tiny_configs import ATTENTION
from common.episodes import Episode, Prompt


@pytest.mark.parametrize("name", ["bloom", "lfm2", "qwen3_5", "mamba", "qwen2_vl", "t5"])
def test_a_prompt_is_read_once_within_the_budget_and_finished_rows_stop(light, monkeypatch, name):
    passes, sample = [], grpo.sample

    def counting(policy, *rest):
        def count(module, inputs):
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(tiny.VOCABULARY):
                passes.append(inputs[0].numel())

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            sample(policy, *rest)

    options = {
        "steps": 1,
        "group_size": 8,
        "max_new_tokens": 40,
        "temperature": 3.0,
        "kl_coef": 0.0,
        "fast_path": False,
    }
    options |= {"reward": function("constant")}
    expected = rollouts(train("grpo", **light("grpo", name, **options)))
    monkeypatch.setattr(grpo, "sample", counting)
    groups = rollouts(train("grpo", **light("grpo", name, micro_batch_tokens=130, **options)))
    widest, generated = (
        max(len(g["prompt_ids"]) for g in groups),
        sum(len(x) for g in groups for x in g["completion_ids"]),
    )
    assert groups == expected and max(passes) <= 130
    assert generated - 40 < sum(passes) <= len(groups) * widest + generated


def test_training_holds_no_tensor_of_all_the_logits(tmp_path, monkeypatch):
    class Widest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (3001,):
                self.rows = max(self.rows, result.numel() // 3001)
            return result

    monkeypatch.setattr("common.kernels.logprobs.TILE_SIZE", {"cpu": 1})
    policy = load_policy(tiny.build("lfm2", tmp_path, vocab_size=3001), longest=99)
    (batch,) = policy.micro_batches([Episode(Prompt([9, 10]), ids=[11] * 90, chosen=[True] * 90)])
    with Widest() as widest:
        policy(batch)[0].sum().backward()
    assert not policy.fast and widest.rows <= 32  # the output layer's own weight, transposed


def test_a_window_that_the_attention_function_is_not_told_of_means_the_padded_path(small, monkeypatch, capsys):
    from common.fast import attention

    honest = attention.through_layout
    monkeypatch.setattr(attention, "through_layout", lambda *x, sliding_window, **more: honest(*x, **more))
    flags = small("grpo", "window")
    train("grpo", **flags)
    assert "padded path, because a trial pass differed" in capsys.readouterr().out
    assert_naive_gradient("grpo", flags)


def test_an_unknown_soft_cap_is_noticed_while_the_logits_are_still_small(light, tmp_path, monkeypatch, capsys):
    shape = ATTENTION | {"num_hidden_layers": 3, "lru_width": 32}
    monkeypatch.setitem(tiny.CONFIGS, "capped", lambda: RecurrentGemmaConfig(**shape))
    train("grpo", **light("grpo", model=tiny.build("capped", tmp_path), steps=1, max_new_tokens=2))
    assert "A forward pass holds all its logits" in capsys.readouterr().out
