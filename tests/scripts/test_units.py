"""No script depends on the reward's zero. Without a KL term, only RLOO's gradient depends on its unit."""

import pytest
from support import SCRIPTS, assert_same_gradient, function

from benchmark.lab.runs import gradient, metrics, train
from benchmark.lib.files import read_jsonl, write_jsonl

REWARDS = {"varied": (1, 0), "shifted": (1, 5), "stretched": (100, 5)}
STEPS = 4


@pytest.fixture
def run(model, data, tmp_path):
    """A run under the script's defaults, with one of REWARDS."""

    def make(script, reward, **flags):
        unit, zero = REWARDS[reward]
        rows = [row | {"rewards": [unit * x + zero for x in row["rewards"]]} for row in read_jsonl(data["text"])]
        flags |= {"model": model(), "dataset": write_jsonl(tmp_path / f"{reward}.jsonl", rows), "max_new_tokens": 10}
        flags |= {"steps": STEPS, "learning_rate": 1e-3, "save_every": 1, "output_dir": str(tmp_path / reward)}
        return train(script, **flags, **({} if script == "gpo" else {"reward": function(reward)}))

    return make


def lengths(folder):
    return [row["length/mean"] for row in metrics(folder)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_adding_a_constant_gives_the_same_run(run, script):
    plain, shifted = run(script, "varied"), run(script, "shifted")
    assert lengths(shifted) == lengths(plain)
    assert_same_gradient(gradient(shifted, STEPS), gradient(plain, STEPS))


@pytest.mark.parametrize("script", SCRIPTS)
def test_without_a_kl_term_another_unit_gives_the_same_run(run, script):
    flags = {"kl_coef": 0.0} | ({"normalize_advantages": True} if script == "rloo" else {})
    plain, stretched = run(script, "varied", **flags), run(script, "stretched", **flags)
    assert lengths(stretched) == lengths(plain)
    # GRPO and GPO add 1e-4 to a std of about 0.2.
    assert_same_gradient(gradient(stretched, STEPS), gradient(plain, STEPS), 3e-3 if script[0] == "g" else 2e-4)


def test_rloos_gradient_is_in_the_rewards_unit_and_adam_cancels_that(run):
    plain, stretched = (run("rloo", reward, kl_coef=0.0, max_grad_norm=0.0) for reward in ("varied", "stretched"))
    assert lengths(stretched) == lengths(plain)
    assert_same_gradient(
        {name: x / 100 for name, x in gradient(stretched, STEPS).items()}, gradient(plain, STEPS), 3e-3
    )


def test_ppos_kl_weight_is_in_the_rewards_unit(run):
    plain, stretched = run("ppo", "varied", kl_coef=0.5), run("ppo", "stretched", kl_coef=50.0)
    assert_same_gradient(gradient(stretched, STEPS), gradient(plain, STEPS))
    ours, theirs = metrics(stretched)[-1], metrics(plain)[-1]
    assert ours["value/mean"] == pytest.approx(100 * theirs["value/mean"] + 5, rel=1e-4)
