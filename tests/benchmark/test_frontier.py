"""The frontier's formulas against enumeration and simulation, and the command that adds a fork."""

from argparse import Namespace
from dataclasses import replace
from itertools import product

import numpy as np
import processes  # noqa: F401, has the runs forked from the tests' server
import pytest
from scipy.special import rel_entr
from support import DIGITS

from benchmark import frontier as command
from benchmark.lab import experiments, frontier
from benchmark.lab.experiments import KL, REWARD
from benchmark.lab.optimum import best_of, objective_error, optimum
from benchmark.lab.recipes import write_recipe
from benchmark.lib.charts import Line
from common.errors import UserError

START = np.random.default_rng(0).dirichlet(np.ones(5), size=3)  # [prompts, completions]
REWARDS = np.array([1, 0, 0, 1, 0])


def reward_and_kl(policy):
    return (policy @ REWARDS).mean(), rel_entr(policy, START).sum(axis=1).mean()


@pytest.mark.parametrize("beta", [0.1, 2])
def test_the_optimum_is_the_start_tilted_by_the_reward(beta):
    tilted = START * np.exp(REWARDS / beta)
    assert optimum(START @ REWARDS, beta) == pytest.approx(reward_and_kl(tilted / tilted.sum(axis=1, keepdims=True)))


def test_best_of_three_is_the_sum_over_all_triples():
    policy = np.zeros_like(START)
    for drawn in product(range(5), repeat=3):
        policy[:, next((i for i in drawn if REWARDS[i]), drawn[-1])] += START[:, drawn].prod(axis=1)
    assert best_of(START @ REWARDS, 3) == pytest.approx(reward_and_kl(policy))


def test_the_curves_error_is_that_of_simulated_estimates():
    def objective(p):
        return 0.1 * np.log(p * np.exp(10) + 1 - p).mean(axis=-1)

    p = np.linspace(0.15, 0.9, 16)
    errors = objective(np.random.default_rng(0).binomial(192, p, size=(200_000, 16)) / 192) - objective(p)
    assert objective_error(p, 192, 0.1) == pytest.approx((errors.std(), errors.mean()), rel=0.06)


def test_the_share_is_0_at_the_start_and_1_at_the_optimum():
    p = START @ REWARDS
    ends = [(p.mean(), 0), optimum(p, experiments.BETA)]
    start = Line("", [{"success_rate": list(enumerate(p))}], "")
    trained = Line("Mine", [{REWARD: [(9, reward)], KL: [(9, kl)]} for reward, kl in ends], "")
    assert frontier.table(start, [trained])[1][1][-2:] == ["50%", "0%, 100%"]


def test_a_fork_cannot_change_the_problem(tmp_path):
    with pytest.raises(UserError, match="the same --max-new-tokens, --steps"):
        command.main(Namespace(script="rloo.py", flags=["--steps=900", "--max_new_tokens", "4"], results=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["remax", "dpo"])
def test_an_online_or_an_offline_fork_joins_the_stored_runs(model, tmp_path, monkeypatch, name):
    task = f"--model {model()} --dataset sentiment --reward {DIGITS} --max-new-tokens 3"
    monkeypatch.setattr(experiments, "FRONTIER_MODEL", model())
    monkeypatch.setattr(experiments, "FRONTIER_TASK", task)
    monkeypatch.setattr(command, "frontier", lambda *x, **named: experiments.frontier(*x, steps=1, **named))
    monkeypatch.setattr(
        command, "EXPERIMENTS", {"frontier": replace(experiments.EXPERIMENTS["frontier"], seeds=range(1))}
    )
    write_recipe(name, tmp_path / "my fork.py")
    command.main(Namespace(script=f"{tmp_path}/my fork.py", flags=[], results=tmp_path / "out", workers=1))
    table = (tmp_path / "out/frontier.md").read_text()
    assert "| Yours |" in table and "| RLOO |" in table and (tmp_path / "out/frontier.png").exists()
