"""A metric covers what its name says, and a reward or a flag that has no effect gets one notice."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support import ONLINE, function

from benchmark.runs import metrics, train, write_jsonl
from common import Meter
from common.episodes import Episode, Prompt
from common.run.evaluation import over_prompts


def lines(capsys, containing):
    return [line for line in capsys.readouterr().out.splitlines() if containing in line]


def test_a_row_that_the_first_reward_did_not_score_is_no_failure(small, tmp_path):
    rows = [{"prompt": f"{task} {i}", "task": task} for task in ("maths", "code") for i in range(2)]
    data, rewards = write_jsonl(tmp_path / "rows.jsonl", rows), [function("maths_only"), function("code_only")]
    options = {"dataset": data, "eval_dataset": data, "reward": rewards, "steps": 0, "eval_samples": 2}
    (row,) = metrics(train("grpo", **small("grpo", **options)))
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
