"""Values and gradients against numbers computed by torchtune, TRL, verl, trlx and the GPO trainer."""

import json
from pathlib import Path

import pytest
import torch

import gpo
import grpo
import ppo
import rloo
from common.episodes import Episode, Prompt
from common.extras.answers.rewards import overlong_penalty
from common.run.metrics import Meter


def cases(script, section):
    file = json.loads(Path(__file__).with_name("golden").joinpath(f"{script}.json").read_text())
    found = [(c.get("inputs") or file["batches"][c["batch"]], c["params"], c["expected"]) for c in file[section]]
    return pytest.mark.parametrize(("inputs", "params", "expected"), found, ids=[c["name"] for c in file[section]])


def flat(values):
    if isinstance(values, torch.Tensor):
        return values.detach().double().flatten()
    return (
        torch.cat([flat(value) for value in values])
        if isinstance(values, list)
        else torch.tensor([values], dtype=torch.float64)
    )


def matrix(rows):
    return torch.tensor(rows, dtype=torch.float64)


def check(expected, tolerance=1e-7, **actual):
    ours, theirs = ({name: flat(values[name]) for name in expected} for values in (actual, expected))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def tokens(inputs):
    lengths = torch.tensor([len(row) for row in inputs["logp"]])
    return flat(inputs["logp"]).requires_grad_(), lengths.double(), torch.repeat_interleave(lengths)


def means(stats):
    return {name: value.double().mean() for name, value in stats.items()}


class Stored:
    """Stands for a model whose log-probabilities the case gives."""

    def __init__(self, logp):
        self.logp = flat(logp)

    def log_probs(self, episodes):
        return self.logp

    def read(self, episodes):
        return self.logp, None, torch.zeros_like(self.logp)


def episodes_of(inputs, dense=False):
    finished = inputs.get("has_eos") or [True] * len(inputs["scores"])
    episodes = []
    for i, (row, score) in enumerate(zip(inputs["old_logp"], inputs["scores"], strict=True)):
        spread = inputs["token_scores"][i] if dense else [0.0] * (len(row) - 1) + [score]
        episodes.append(
            Episode(Prompt([0]), chosen=[True] * len(row), finished=finished[i], reward=score, token_rewards=spread)
        )
    return episodes


@cases("grpo", "advantages")
def test_grpo_advantages(inputs, params, expected):
    check(expected, advantages=grpo.group_advantages(matrix(inputs["rewards"]), params["scale"], params["eps"]))


@cases("grpo", "losses")
def test_grpo_losses(inputs, params, expected):
    names = {
        "variant": "loss_type",
        "beta": "kl_coef",
        "eps_low": "clip_low",
        "eps_high": "clip_high",
        "cap": "cispo_cap",
        "tis_cap": "tis_cap",
        "max_len": "max_new_tokens",
    }
    args = grpo.Args(**{flag: params[name] for name, flag in names.items() if name in params})
    logp, lengths, owner = tokens(inputs)
    if params.get("mask_truncated"):
        lengths = lengths * ~torch.tensor(inputs["truncated"]).bool()
    given = {
        "advantage": flat(inputs["advantages"])[owner],
        "weight": grpo.loss_weights(lengths, args)[owner],
        "owner": owner,
    }
    given |= {"ref_logp": flat(inputs["ref_logp"])} | (
        {} if params.get("on_policy") else {"old_logp": flat(inputs["old_logp"])}
    )
    if args.tis_cap:
        given["sampler_logp"] = flat(inputs["sampler_logp"])
    kept = lengths[owner] > 0
    loss, stats = grpo.grpo_loss(logp[kept], args, **{name: value[kept] for name, value in given.items()})
    check(expected, loss=loss, grad_logp=torch.autograd.grad(loss, logp)[0], **means(stats))


@cases("grpo", "overlong_penalty")
def test_overlong_penalty(inputs, params, expected):
    check(
        expected,
        penalty=[
            params["factor"] * overlong_penalty(n, params["max_len"], params["buffer"]) for n in inputs["lengths"]
        ],
    )


@cases("grpo", "dynamic_sampling")
def test_dynamic_sampling(inputs, params, expected):
    check(expected, kept_groups=grpo.varies(matrix(inputs["rewards"])).nonzero())


@cases("rloo", "advantages")
def test_rloo_advantages(inputs, params, expected):
    check(expected, advantages=rloo.leave_one_out(matrix(inputs["rewards"]), params["normalize_advantage"]))


@cases("rloo", "shaping")
def test_rloo_shaping(inputs, params, expected, monkeypatch):
    args = rloo.Args(
        group_size=params["k"],
        kl_coef=params["kl_coef"],
        truncation_penalty=params["missing_eos_penalty"] or 0.0,
        normalize_rewards=params["normalize_reward"],
        reward_clip=params["reward_clip"] if params["normalize_reward"] else None,  # upstream ties the two
        normalize_advantages=params["normalize_advantage"],
    )
    seen = {}
    monkeypatch.setattr(Meter, "spread", lambda self, name, values: seen.update({name: values}))
    rloo.prepare(Stored(inputs["old_logp"]), Stored(inputs["ref_logp"]), episodes_of(inputs), args, Meter())
    check(
        expected,
        shaped_scores=seen["score"],
        kl_reward=seen["kl_reward"],
        rewards=seen["total_reward"],
        advantages=seen["advantage"],
    )


@cases("rloo", "losses")
def test_rloo_losses(inputs, params, expected):
    args = rloo.Args(clip_low=params["eps"], clip_high=params["eps"])
    logp, lengths, owner = tokens(inputs)
    old = None if params.get("on_policy") else flat(inputs["old_logp"])
    loss, stats = rloo.rloo_loss(
        logp, args, flat(inputs["advantages"])[owner], rloo.loss_weights(lengths, args)[owner], owner, old
    )
    check(expected, loss=loss, grad_logp=torch.autograd.grad(loss, logp)[0], **means(stats))


@cases("ppo", "token_rewards")
def test_ppo_token_rewards(inputs, params, expected):
    # With values of 0 and no discounted future, a token's return is its own reward.
    args = ppo.Args(kl_coef=params["kl_coef"], gamma=0.0, group_size=1, normalize_values=False)
    models = Stored(inputs["old_logp"]), Stored(inputs["ref_logp"])
    experience = ppo.prepare(
        *models, episodes_of(inputs, params["dense"]), ppo.ScoreScale(), ppo.KLController(), args, Meter()
    )
    check(expected, rewards=experience.tokens["returns"])


@cases("ppo", "gae")
def test_ppo_gae(inputs, params, expected):
    values = flat(inputs["values"])
    advantages = ppo.gae(
        flat(inputs["rewards"]), values, [len(row) for row in inputs["values"]], params["gamma"], params["lam"]
    )
    check(expected, advantages=advantages, returns=advantages + values, whitened=ppo.whiten(advantages))


@cases("ppo", "losses")
def test_ppo_losses(inputs, params, expected):
    args = ppo.Args(
        clip_low=params["eps"], clip_high=params["eps"], value_clip=params["value_clip"], value_coef=params["vf_coef"]
    )
    logp, lengths, owner = tokens(inputs)
    value = flat(inputs["values"]).requires_grad_()
    old = [flat(inputs[name if params.get("on_policy") else f"old_{name}"]) for name in ("logp", "values")]
    weight = ppo.loss_weights(lengths, args)[owner]
    loss, stats = ppo.ppo_loss(logp, value, args, flat(inputs["advantages"]), flat(inputs["returns"]), weight, *old)
    loss.backward()
    check(expected, loss=loss, grad_logp=logp.grad, grad_values=value.grad, **means(stats))


@cases("ppo", "kl_controller")
def test_ppo_kl_controller(inputs, params, expected):
    controller, history = ppo.KLController(), []
    for kl, count in zip(inputs["kl"], inputs["n_steps"], strict=True):
        controller.update(kl, count, params["target"], params["horizon"])
        history.append(params["init_kl_coef"] * controller.factor)
    check(expected, kl_coef=history)


@cases("ppo", "running_moments")
def test_ppo_running_moments(inputs, params, expected):
    scale = ppo.ScoreScale()
    for i, scores in enumerate(inputs["scores"]):
        alone = ppo.ScoreScale()
        for moments in (scale, alone):
            moments.update(flat(scores))
        actual = {"mean": scale.mean, "var": scale.squares / scale.count, "std": scale.divisor("running")}
        check(
            {name: values[i] for name, values in expected.items()},
            **actual,
            batch_mean=alone.mean,
            batch_std=alone.first_batch,
        )


@cases("ppo", "score_scaling")
def test_ppo_score_scaling(inputs, params, expected):
    args = ppo.Args(scale_rewards=params["scale"].replace("ref", "first_batch"), reward_clip=params["score_clip"])
    scale = ppo.ScoreScale()
    batches = [episodes_of({"scores": scores, "old_logp": [[0]] * len(scores)}) for scores in inputs["scores"]]
    check(expected, scaled=[ppo.token_scores(episodes, scale, args) for episodes in batches])


@cases("gpo", "advantages")
def test_gpo_advantages(inputs, params, expected):
    check(expected, advantages=[gpo.group_advantages(flat(rewards)) for rewards in inputs["rewards"]])


@cases("gpo", "losses")
def test_gpo_losses(inputs, params, expected):
    logp, lengths, owner = tokens(inputs)
    advantage, weight = flat(inputs["advantages"])[owner], (1 / (flat(inputs["group_size"]) * lengths))[owner]
    loss, stats = gpo.gpo_loss(logp, gpo.Args(kl_coef=params["beta"]), advantage, weight, flat(inputs["ref_logp"]))
    probabilities = {
        "mean_prob": stats["probability"].mean(),
        "mean_prob_times_advantage": (stats["probability"] * advantage).mean(),
    }
    check(expected, loss=loss, grad_logp=torch.autograd.grad(loss, logp)[0], kl=stats["kl"].mean(), **probabilities)
