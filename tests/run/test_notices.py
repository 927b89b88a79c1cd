"""A metric covers what its name says, and a reward or a flag that has no effect gets one notice."""

import importlib
import math

import pytest
from support import ONLINE, function

from benchmark.lab.runs import metrics, train
from benchmark.lib.files import write_jsonl
from common import Meter
from common.episodes import Episode, Prompt
from common.run.evaluation import over_prompts


def lines(capsys, containing):
    return [line for line in capsys.readouterr().out.splitlines() if containing in line]


def test_a_row_that_the_first_reward_did_not_score_is_no_failure(light, tmp_path):
    rows = [{"prompt": f"{task} {i}", "task": task} for task in ("maths", "code") for i in range(2)]
    data, rewards = write_jsonl(tmp_path / "rows.jsonl", rows), [function("maths_only"), function("code_only")]
    options = {"dataset": data, "eval_dataset": data, "reward": rewards, "steps": 0, "eval_samples": 2}
    (row,) = metrics(train("grpo", **light("grpo", **options)))
    assert row["eval/pass@1"] == row["eval/pass@2"] == row["eval/reward/mean"] == 1


def test_pass_at_k_needs_k_scored_completions():
    def passes(*groups):
        episodes = [
            Episode(Prompt([p]), (p, g), reward=score, scores={"only": score})
            for p, group in enumerate(groups)
            for g, score in enumerate(group)
        ]
        return [over_prompts(episodes)[name] for name in ("pass@1", "pass@2")]

    assert passes([1, 0], [0, math.nan]) == [0.25, 1]
    assert all(map(math.isnan, passes([math.nan, math.nan])))


@pytest.mark.parametrize("held_out", [False, True])
def test_no_episodes_give_no_metrics(held_out):
    meter = Meter()
    meter.describe([], held_out)
    assert meter.values == {}


@pytest.mark.parametrize("others", [[], [function("varied")]], ids=["alone", "beside a live one"])
@pytest.mark.parametrize("script", ONLINE)
def test_a_constant_reward_is_named_once(small, capsys, script, others):
    options = {"steps": 7, "kl_coef": 0.0, "max_new_tokens": 2, "save_every": 0}
    train(script, **small(script, reward=[*others, function("constant")], **options))
    printed = capsys.readouterr().out
    (warning,) = [line for line in printed.splitlines() if line.startswith("Warning") and "constant in" in line]
    assert "The reward constant was constant in the last 5 steps: it gave 0.35 to every completion." in warning
    assert "varied" not in warning and "constant (weight 1)." in printed


def test_a_constant_metric_is_no_reward(light, capsys):
    rewards = [function("odd"), function("constant")]  # `odd` logs a constant metric
    train("grpo", **light("grpo", reward=rewards, reward_weights=[1, 0]))
    assert not lines(capsys, "was constant")


@pytest.mark.parametrize(
    ("script", "options", "named"),
    [
        ("grpo", {"clip_high": 0.28}, "--clip-high, because a clip acts only with --epochs or --minibatches"),
        ("grpo", {"loss_type": "gspo", "clip_low": 3e-4, "clip_high": 4e-4}, "--clip-low, --clip-high,"),
        ("grpo", {"clip_high": 0.28, "minibatches": 2}, None),
        ("grpo", {"clip_high": 0.28, "epochs": 2, "loss_type": "cispo"}, "--clip-high,"),
        ("grpo", {"cispo_cap": 2.0, "epochs": 2}, "--cispo-cap,"),
        ("grpo", {"teacher_coef": 2.0}, "--teacher-coef,"),
        ("rloo", {"clip_low": 0.1}, "--clip-low,"),
        ("rloo", {"max_turns": 2}, "--max-turns,"),
        ("ppo", {"value_clip": 0.1}, None),
        ("ppo", {"value_clip": 0.1, "epochs": 1}, "--value-clip,"),
        ("ppo", {"kl_horizon": 9}, "--kl-horizon,"),
        ("gpo", {"lora_alpha": 9.0}, "--lora-alpha,"),
    ],
    ids=str,
)
def test_a_flag_without_effect_is_named_once(capsys, script, options, named):
    importlib.import_module(script).Args(**options).check()
    assert [f"no effect from {named}" in line for line in lines(capsys, "Warning")] == ([True] if named else [])
