"""A few steps on pretrained models from the hub, with their own tokenizers and templates."""

import pytest
from support import assert_same_gradient

from benchmark.lab import naive
from benchmark.lab.runs import gradient, metrics, rollouts, train

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm_on_the_built_in_task(tmp_path, capsys):
    (tmp_path / "reward.py").write_text("def length(completions, **_): return [len(c) for c in completions]")
    flags = {
        "steps": 1,
        "prompts_per_step": 2,
        "group_size": 2,
        "eval_prompts": 2,
        "max_grad_norm": 0.0,
        "kl_coef": 0.0,
    }
    folder = train("grpo", **flags, reward=f"{tmp_path}/reward.py:length", save_rollouts=True, output_dir=str(tmp_path))
    printed = capsys.readouterr().out
    assert "takes the fast path" in printed and "before training" in printed and "after step 1" in printed
    assert metrics(folder)[1]["sampler_gap"] < 1e-3
    model, groups = naive.load(SMOL).float(), rollouts(folder)
    for group in groups:
        logps = [naive.forward(model, group, i, flags)[0] for i in range(2)]
        group["samples"] = [{"logp": logp, "ref": logp.detach()} for logp in logps]
    naive.grpo(groups, flags).backward()
    assert_same_gradient(gradient(folder, 1), {f"model.{name}": w.grad for name, w in model.named_parameters()}, 1e-3)


def test_distilgpt2_with_the_sentiment_classifier(tmp_path):
    flags = {"steps": 1, "prompts_per_step": 2, "group_size": 4, "eval_prompts": 2, "train_layers": 1}
    row = metrics(train("ppo", model="distilbert/distilgpt2", dataset="sentiment", **flags, output_dir=str(tmp_path)))[
        1
    ]
    assert 0 <= row["reward/min"] < row["reward/max"] <= 1
    assert row["kl"] == pytest.approx(0, abs=1e-4) and row["sampler_gap"] < 1e-3
