"""Sampling does what a fork's code says: in stages, in branches, and with the policy as the fork has changed it."""

import copy
import io
import sys
import types
from dataclasses import replace

import pytest
import torch
from support import load_policy
from torch import nn

import grpo
from benchmark.gpu.rehearsal import DEVICE
from benchmark.lab import naive
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.sampling import sampler

ARGS = grpo.Args(max_new_tokens=12)


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def policy(model, request):
    return load_policy(model(), longest=40, fast_path=request.param)


def sampled(policy, *limits, episodes=None):
    episodes = episodes or [Episode(Prompt([9, 10, 11 + i % 3]), (0, i)) for i in range(12)]
    with policy.sampler.current_weights():
        for limit in limits:
            grpo.sample(policy, episodes, replace(ARGS, max_new_tokens=limit))
    return episodes


def test_stages_give_the_tokens_and_the_limit_of_one_whole(policy):
    whole, staged = sampled(policy, 12), sampled(policy, 5, 3, 4)
    assert [e.ids for e in staged] == [e.ids for e in whole]
    assert {e.limit for e in whole + staged} == {12}
    assert min(len(e.ids) for e in whole) < 5 and max(len(e.ids) for e in whole) > 8


def test_a_finished_episode_goes_on_once_its_stop_token_is_replaced(policy):
    episode = next(episode for episode in sampled(policy, 12) if episode.finished)
    length = len(episode.ids)
    episode.ids[-1], episode.chosen[-1] = 9, False  # as budget forcing does
    assert len(sampled(policy, 1, episodes=[episode])[0].ids) == length + 1


def test_branches_differ_and_plain_copies_earn_a_warning(policy, capsys):
    trunk = next(episode for episode in sampled(policy, 2) if not episode.finished)
    branches = sampled(policy, 6, episodes=[trunk.branch(number) for number in range(4)])
    assert len({tuple(e.ids) for e in branches}) > 2 and {tuple(e.ids[:2]) for e in branches} == {tuple(trunk.ids)}
    assert {e.seed[:-1] for e in branches} == {trunk.seed[:-1]} and "Warning" not in capsys.readouterr().out
    sampled(policy, 3, 3, episodes=[copy.deepcopy(trunk) for _ in range(4)])
    assert capsys.readouterr().out.count("episode.branch") == 1


def steer(policy):
    policy.layers[0].register_forward_hook(lambda _, __, output: output + 1)


def change_activation(policy):
    policy.layers[1].mlp.act_fn.register_forward_hook(lambda _, __, output: -output)


def swap_module(policy):
    policy.layers[0].mlp.act_fn = nn.Tanh()


def set_attribute(policy):
    policy.layers[0].input_layernorm.variance_epsilon = 3.0


def replace_forward(policy):
    mlp = policy.layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x)), mlp)


def change_logits(policy):
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)


def swap_head(policy):
    policy.model.lm_head = nn.Sequential(policy.model.lm_head, nn.Softplus())


def assert_followed(policy, change):
    def gap(episodes):
        return (policy.log_probs(episodes).cpu() - torch.tensor([x for e in episodes for x in e.sampler_logps])).abs()

    before = sampled(policy, 3)
    change(policy)
    assert gap(sampled(policy, 3)).max() < 1e-4 < 0.01 < gap(before).mean()


@pytest.mark.parametrize(
    "change", [steer, change_activation, swap_module, set_attribute, replace_forward, change_logits, swap_head]
)
def test_training_and_sampling_both_follow_a_change_to_the_model(policy, change):
    assert_followed(policy, change)


@pytest.mark.parametrize("change", [change_activation, swap_module])
def test_they_follow_it_on_cuda_too(quick_gpu, model, capsys, change):
    assert_followed(load_policy(model(), longest=40, precision="float32").to(DEVICE), change)
    assert capsys.readouterr().out.count("no CUDA graph, because the model has hooks") == (change is change_activation)


def test_a_hook_on_the_whole_model_is_followed_or_named(policy, capsys):
    def double(_, __, output):
        output.logits = 2 * output.logits

    if policy.fast:
        policy.model.register_forward_hook(double)
        sampled(policy, 1)
        assert "skips hooks on the whole model" in capsys.readouterr().out
    else:
        assert_followed(policy, lambda policy: policy.model.register_forward_hook(double))


def test_the_samplers_model_cannot_be_changed_in_vain(policy):
    with pytest.raises(UserError, match="only inside `current_weights`"):
        _ = policy.sampler.model


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(policy, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(sampler, "PROGRESS_DELAY", 0)
    monkeypatch.setattr(sampler.tqdm, "update", lambda bar, n: setattr(bar, "n", bar.n + n) or bar.refresh())
    sampled(policy, 4)
    assert ("12/12" in screen.getvalue() and "tokens/s=" in screen.getvalue()) if terminal else not screen.getvalue()


def test_a_batch_whose_episodes_are_replaced_is_run_with_their_prompts(policy, model):
    (batch,) = policy.micro_batches(sampled(policy, 3))
    hinted = [replace(e, prompt=Prompt([30 - e.prompt.ids[-1], *e.prompt.ids])) for e in batch.episodes]
    stock = naive.load(model())
    expected = torch.cat([stock(torch.tensor([e.sequence])).logits[0, 3:-1] for e in hinted])
    torch.testing.assert_close(policy(replace(batch, episodes=hinted), logits=True), expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="same chosen tokens"):
        policy(replace(batch, episodes=hinted[::-1]))


def test_the_plain_path_refuses_tokens_that_its_cache_would_miss(model):
    policy = load_policy(model(), longest=40, fast_path=False)
    with policy.sampler.current_weights(), pytest.raises(UserError, match="one token in each step"):
        for (episode,), _, _ in policy.sampler.decode([Episode(Prompt([9]))], 5, 1):
            episode.extend([10, 11], chosen=False)
