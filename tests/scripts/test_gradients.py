"""Every script's gradient equals the naive one, on every kind of model and with every option that touches it."""

from math import log

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from support import FAST, ONLINE, SCRIPTS, assert_naive_gradient, function

from benchmark.lab import naive
from benchmark.lab.runs import metrics, rollouts, train, weights
from common.episodes import Episode
from common.models import loader

PADDED = ["bloom", "mamba", "t5", "idefics3", "qwen2_vl"]


def check(script, flags):
    train(script, **flags)
    assert_naive_gradient(script, flags)
    return metrics(flags["output_dir"])


# RLOO asks the same of a model as GRPO. PPO also asks for hidden states, and GPO has stored tokens in place of samples.
# test_families.py has GRPO on the families that the manual lists.
ARCHITECTURES = [("grpo", name) for name in ("llama", "gpt2", "gemma2", "phi", "granite", "mixtral")]
ARCHITECTURES += [("grpo", name) for name in ("bloom", "idefics3", "qwen2_vl")]
ARCHITECTURES += [("ppo", name) for name in ("llama", "gpt2", *PADDED)]  # the fast path has the hidden states anyway
ARCHITECTURES += [("rloo", "llama"), ("rloo", "bloom"), *(("gpo", name) for name in ("llama", *PADDED[-4:]))]


@pytest.mark.parametrize(("script", "name"), ARCHITECTURES)
@pytest.mark.slow
def test_architectures(small, capsys, script, name):
    first, second = check(script, small(script, name, micro_batch_tokens=150))
    printed = capsys.readouterr().out
    assert ("takes the fast path" in printed) == (name in FAST) != ("takes the padded path" in printed)
    assert "without a cache" not in printed
    # Despite dropout in the config and a temperature, sampler, policy and reference agree before any update.
    assert abs(first["kl"]) < 1e-6 < abs(second["kl"])
    if script != "gpo":
        assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-4


# Each option meets PPO, whose policy differs, and one of the others. test_ranks.py has more pairings.
OPTIONS = [("grpo", {"fast_path": False}), ("rloo", {"lora_rank": 2}), ("gpo", {"activation_checkpointing": True})]
OPTIONS += [("grpo", {"turns": True})]
OPTIONS += [("gpo", {"kl_coef": 0.0, "prompts_per_step": 4})]  # the fifth group has equal rewards, and is dropped


@pytest.mark.parametrize(("script", "options"), OPTIONS + [("ppo", options) for _, options in OPTIONS], ids=str)
def test_options(small, script, options):
    check(script, small(script, **options))


@pytest.mark.parametrize("name", ["gpt2", "bloom", "t5", "idefics3"])
@pytest.mark.slow
def test_lora_on_other_kinds_of_model(small, name):
    flags = small("grpo", name, lora_rank=2, activation_checkpointing=True)
    check("grpo", flags)
    assert all("lora_" in key and "vision" not in key for key in weights(flags["output_dir"], 1))


@pytest.mark.parametrize("reward", ["sometimes_constant", "sometimes_unscored", "per_token"])
@pytest.mark.parametrize("script", ONLINE)
def test_rewards_of_every_shape(small, script, reward):
    flags = small(script, reward=function(reward), kl_coef=0.0)
    last = check(script, flags)[-1]
    rewards = [row["rewards"] for row in rollouts(flags["output_dir"], 2)]
    assert last["reward/unscored"] == sum(group.count(None) for group in rewards)
    assert (last["reward/unscored"] > 0) == (reward == "sometimes_unscored")
    assert last["constant_groups"] == pytest.approx(sum(len(set(group) - {None}) < 2 for group in rewards) / 5)
    assert "kl" not in last


@pytest.mark.parametrize(
    "options", [{"train_layers": 1}, {"value_layers": 1}, {"train_layers": 1, "value_layers": 2}], ids=str
)
def test_ppo_top_layers(small, monkeypatch, options):
    if "train_layers" in options:
        monkeypatch.delattr("common.policy.Policy.frozen")  # the hydra must not load a second model
    flags = small("ppo", **options)
    check("ppo", flags)
    trunk = [key for key in weights(flags["output_dir"], 1) if key.startswith("model.") and ".layers.1." not in key]
    assert bool(trunk) == ("train_layers" not in options)


@pytest.mark.parametrize("script", SCRIPTS)
def test_named_reference(small, model, script):
    assert check(script, small(script, reference=model("qwen3", 1)))[0]["kl"] > 0.1


@pytest.mark.parametrize("options", [{}, {"reward": "none", "group_size": 1}], ids=["beside a reward", "alone"])
def test_teacher(small, model, options):
    rows = check("grpo", small("grpo", teacher=model("window", 1), teacher_coef=0.5, kl_coef=0.0, **options))
    assert rows[0]["teacher_kl"] > 0.1


def test_tis_weighs_each_token_by_the_samplers_error_up_to_the_cap(small, monkeypatch):
    append, objective = Episode.append, naive.grpo
    # The sampler reports tokens 0, 1, 2, 3... as 1, 1 / 2, 1 / 3, 1... times as likely as they are.
    monkeypatch.setattr(Episode, "append", lambda e, token, logp, *x: append(e, token, logp - log(1 + token % 3), *x))

    def weighted(groups, flags):
        extra = 0
        for group in groups:
            rewards = torch.tensor(group["rewards"])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for advantage, ids, sample in zip(advantages, group["completion_ids"], group["samples"], strict=True):
                weight = (1.0 + torch.tensor(ids) % 3).clamp(max=2.5)
                extra += (-(weight - 1) * advantage * sample["logp"]).mean() / (len(groups) * len(rewards))
        return objective(groups, flags) + extra

    monkeypatch.setattr(naive, "grpo", weighted)
    check("grpo", small("grpo", tis_cap=2.5, loss_type="grpo", micro_batch_tokens=150))


def test_gpo_log_probability(small):
    check("gpo", small("gpo", loss_type="log_probability"))


@pytest.mark.parametrize(("script", "options"), [("grpo", {"loss_type": "grpo"}), ("gpo", {"divide_by_length": True})])
def test_the_sources_own_weights(small, script, options):
    check(script, small(script, **options))


def test_sampling_without_a_cache(light, monkeypatch):
    cached = train("grpo", **light("grpo", "bloom"))
    monkeypatch.setattr("common.sampling.probe.Probe.cache_works", lambda self: False)
    assert rollouts(train("grpo", **light("grpo", "bloom", micro_batch_tokens=99))) == rollouts(cached)


@pytest.mark.parametrize("name", ["window", "lfm2", "qwen2_vl"])
@pytest.mark.slow
def test_an_environment_with_other_kinds_of_model(small, name):
    check("grpo", small("grpo", name, turns=True))


@pytest.mark.parametrize("name", ["t5", "idefics3"])
def test_teacher_and_reference_for_other_kinds_of_model(small, model, name):
    check("grpo", small("grpo", name, teacher=model(name, 1), teacher_coef=0.5, reference=model(name, 2)))


def test_ppo_top_layers_of_a_decoder(small):
    check("ppo", small("ppo", "t5", train_layers=1))


@pytest.mark.parametrize("name", ["llama", "bloom", "t5", "idefics3"])
@pytest.mark.slow
def test_qlora_equals_lora_over_the_rounded_weights(small, monkeypatch, name):
    flags = small("grpo", name, lora_rank=2, load_in_4bit=True)
    train("grpo", **flags)
    quantised, load = loader.load(loader.Source(flags["model"]), torch.float32), naive.load

    def rounded(folder):
        model = load(folder)
        for key, weight in quantised.named_parameters():
            if weight.dtype == torch.uint8:
                model.get_parameter(key).data = dequantize_4bit(weight.data, weight.quant_state).float()
        return model

    monkeypatch.setattr(naive, "load", rounded)
    assert_naive_gradient("grpo", flags)


def test_an_unknown_change_to_the_logits_falls_back(small, monkeypatch, capsys):
    monkeypatch.setattr("common.models.loader.LogitTransform.of", classmethod(lambda cls, model: cls(1.0, None)))
    check("grpo", small("grpo", "granite"))
    assert "differed from its own forward pass" in capsys.readouterr().out
