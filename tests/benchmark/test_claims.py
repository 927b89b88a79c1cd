"""The scripts reach an exact optimum, the page shows the stored runs, and a rerun is judged fairly."""

import importlib
import inspect
import shlex
from dataclasses import replace
from itertools import product

import numpy as np
import processes  # noqa: F401, has the sweep's processes forked from the tests' server
import pytest
import torch
import tyro
from support import ROOT

import grpo
from benchmark.claims import __main__ as runner
from benchmark.claims import baselines, optimum
from benchmark.claims.forks import rounded_sampler
from benchmark.claims.shared import Exact, claim, kl, verdict
from benchmark.claims.shared.measure import measure_exports
from benchmark.lab import reruns
from benchmark.lab.runs import gradient, train
from benchmark.lab.store import Results
from benchmark.lib.files import STORED, markdown, read_jsonl, write_jsonl
from common.errors import UserError

PAGE = (ROOT / "docs/claims.md").read_text() + (STORED / "README.md").read_text()
NAMES = [name for name in claim.names() if f"\n## {name}\n" in PAGE]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    optimum.TOY.write(folder, seed=0)
    return folder


def flags(start, folder, **more):
    task = {"dataset": str(start / "train.jsonl"), "reward": "benchmark.claims.shared.toy:starts_with"}
    return task | {"model": str(start), "max_new_tokens": 4, "output_dir": str(folder)} | more


@pytest.mark.parametrize(("script", "own"), [("rloo", {}), ("ppo", {"gae_lambda": 1})])
def test_a_run_ends_near_the_exact_optimum(start, tmp_path, script, own):
    settings = {"steps": 40, "group_size": 12, "learning_rate": 4e-3, "lr_schedule": "linear", "kl_coef": 0.5}
    first, last = measure_exports(optimum.CLAIM, train(script, **flags(start, tmp_path, **settings, **own)))
    assert first["gap"] > 0.4 and last["gap"] < 0.02
    exact = Exact(optimum.TOY, start)  # half or twice the KL term would lead well outside that bound
    assert all(kl(exact.optimum(wrong), exact.optimum(0.5)) > 0.08 for wrong in (0.25, 1))


@pytest.mark.parametrize("name", claim.names())
def test_the_listed_replies_are_all_the_replies_and_every_metric_is_measured(tmp_path, name):
    found = claim.find(name)
    found.toy.write(tmp_path, seed=1)
    exact = Exact(found.toy, tmp_path)
    torch.testing.assert_close(exact.reference.exp().sum(dim=1), torch.ones(len(exact.rows)).double())
    measured = found.measure(exact, exact.reference, {"kl_coef": 1}) if found.measure else {}
    for arm in filter(callable, found.arms.values()):
        measured |= arm(exact)[0]
    assert found.metrics.keys() - {"clip_fraction"} <= measured.keys()


def test_the_moments_of_a_gradient_are_those_over_every_possible_group(tmp_path, monkeypatch):
    baselines.TOY.write(tmp_path, seed=0)
    exact = Exact(baselines.TOY, tmp_path)
    monkeypatch.setattr(baselines, "SIZES", (3,))
    advantages = baselines.ADVANTAGES["grpo"]
    groups = torch.tensor(list(product(range(len(exact.replies)), repeat=3)))
    mean, variance = 0, 0
    for p, rewards, scores in zip(exact.reference.exp(), exact.rewards, exact.scores(), strict=True):
        weights = torch.zeros(len(groups), len(p)).double().scatter_add(1, groups, advantages(rewards[groups]) / 3)
        chances = p[groups].prod(dim=1)
        own = chances @ weights @ scores
        variance += chances @ (weights @ (scores @ scores.T) * weights).sum(dim=1) - own.square().sum()
        mean += own
    (row,) = baselines.moments(advantages, exact)
    assert row["noise"] == pytest.approx(float(variance / mean.square().sum()))


@pytest.mark.parametrize("name", ["k1_loss", "k3_ratio", "maxrl", "best_samples"])
def test_a_fork_is_on_the_page_and_changes_its_scripts_gradient(start, tmp_path, monkeypatch, name):
    fork = importlib.import_module(f"benchmark.claims.forks.{name}")
    function = fork.grpo_loss if name.startswith("k") else fork.group_advantages
    assert inspect.getsource(function) in PAGE
    script, settings = "grpo", flags(start, tmp_path, steps=2, learning_rate=1e-2, kl_coef=1, save_every=1)
    if name == "best_samples":
        rows = [{"prompt": "a", "completions": ["a", "ab", "b"], "rewards": [1, 0.5, 0]}]
        script, settings["dataset"] = "gpo", write_jsonl(tmp_path / "groups.jsonl", rows)
        del settings["reward"]
    plain = gradient(train(script, **settings | {"output_dir": str(tmp_path / "plain")}), 2)
    monkeypatch.setattr(importlib.import_module(script), function.__name__, function)
    forked = gradient(train(script, **settings | {"output_dir": str(tmp_path / "fork")}), 2)
    assert any(not torch.allclose(plain[key], forked[key], atol=1e-3) for key in plain)


def test_per_sequence_weights_change_the_gradient_only_if_the_sampler_is_rounded(start, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "rollout", rounded_sampler.rollout)
    monkeypatch.setattr(grpo, "grpo_loss", rounded_sampler.grpo_loss)
    monkeypatch.setattr(grpo, "Args", rounded_sampler.Args)

    def gap(bits):
        options = [{"steps": 1, "sampler_bits": bits, "tis_cap": 1e9, "sequence_weights": x} for x in (False, True)]
        one, other = (
            gradient(train("grpo", **flags(start, tmp_path / f"{bits}{i}", **x)), 1) for i, x in enumerate(options)
        )
        return max((one[key] - other[key]).abs().max() for key in one)

    assert gap(23) < 1e-5 < 1e-4 < gap(1)
    assert torch.equal(rounded_sampler.rounded(weights := torch.randn(99), 7), weights.bfloat16().float())


def test_the_page_shows_the_stored_runs(monkeypatch):
    tables, plots = {}, []
    monkeypatch.setattr(runner, "publish", lambda _, name, *table: tables.update({name: markdown(*table)}))
    monkeypatch.setattr(runner, "draw", lambda _, path, columns: plots.append(path))
    runner.main(runner.Args(tuple(NAMES), results=STORED, reprint=True))
    for name, text in tables.items():
        assert f"<!-- table: {name} -->\n{text}<!-- end -->" in PAGE
    assert len(NAMES) >= 15 and set(plots) == set(STORED.glob("claims/*.png"))
    assert all(f"results/claims/{path.name})" in PAGE for path in plots)


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_runs_were_made_by_todays_commands(name):
    experiment, stored = claim.experiment(name), Results(STORED / "claims", name)
    for (arm, commands), seed in product(experiment.arms.items(), experiment.seeds):
        run, folder = stored.stored(f"{arm} {seed}"), ROOT / "runs/benchmark/claims" / name
        assert run["flags"] == reruns.literal([*experiment.setup, *commands], folder, arm, seed)
        assert run["commit"].isalnum()
    for commands in experiment.arms.values():
        for _, script, *words in map(shlex.split, reruns.literal(commands, folder, "arm", 0)):
            if script.endswith(".py") and "/" not in script:  # a recipe is written by the setup
                tyro.cli(importlib.import_module(script.removesuffix(".py")).Args, args=words)


@pytest.mark.parametrize("name", sorted({*NAMES} - {"staleness"}))  # whose own runs are long
def test_the_longer_runs_differ_only_in_their_steps(name):
    usual, longer = claim.experiment(name), claim.experiment(name, longer=True)
    stored, folder = Results(STORED / "claims", f"{name}-longer"), ROOT / f"runs/benchmark/claims/{name}-longer"
    arms = runner.tested_arms(name)
    assert bool(arms) == (name != "baselines")
    for arm, seed in product(arms, longer.seeds):
        run = stored.stored(f"{arm} {seed}")
        assert run["flags"] == reruns.literal([*longer.setup, *longer.arms[arm]], folder, arm, seed)
        pairs = zip(" ".join(usual.arms[arm]).split(), " ".join(longer.arms[arm]).split(), strict=True)
        assert {int(new) / int(old) for old, new in pairs if old != new} == {3}


@pytest.mark.parametrize(
    ("values", "side", "expected"),
    [
        ([0.5, 0.6, 0.7], "above", verdict.HOLDS),
        ([0.5, 0.6, 0.7], "below", verdict.FAILS),
        ([0.01, 0.02, 0.03], "above", verdict.FAILS),  # a real effect, but too small to count
        ([0.0, 0.3, 0.6], "above", verdict.UNCLEAR),
        ([0.9], "above", verdict.UNCLEAR),
        ([0.9, np.nan], "below", verdict.UNCLEAR),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(values, side, expected):
    assert verdict.Test("", np.array(values), side, 0.1).verdict() == expected


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_seeds_agree_with_themselves_two_at_a_time(name):
    for test in claim.find(name).tests(runner.stored_runs(name)):
        pairs = test.values.reshape(-1, 2)
        assert all(verdict.rerun_verdict(replace(test, values=pair), test) != "DISAGREES" for pair in pairs)


@pytest.mark.parametrize("name", NAMES)
def test_no_effect_never_agrees_with_an_effect(name):
    for test in claim.find(name).tests(runner.stored_runs(name)):
        if not test.passes(0) and test.verdict() != verdict.FAILS:
            assert verdict.rerun_verdict(replace(test, values=np.zeros(2)), test) != "agrees"


def test_a_rerun_that_misses_the_optimum_exits_with_a_message(tmp_path):
    runs = read_jsonl(STORED / "claims/optimum.jsonl")
    for run in runs:
        if run["name"].startswith("rloo-0.5 "):
            run["curves"]["gap"][-1][1] = 0.02
    (tmp_path / "claims").mkdir()
    write_jsonl(tmp_path / "claims/optimum.jsonl", runs)
    with pytest.raises(SystemExit, match="disagrees with the stored one for: optimum"):
        runner.main(runner.Args(("optimum",), seeds=2, results=tmp_path, reprint=True))
    assert (tmp_path / "claim-optimum.md").read_text().count("DISAGREES") == 1


def test_a_rerun_reuses_nothing(tmp_path):
    for _ in range(2):
        runner.main(runner.Args(("baselines",), seeds=1, results=tmp_path, workers=1))
    assert len(read_jsonl(tmp_path / "claims/baselines.jsonl")) == 2 * len(baselines.ADVANTAGES)
    assert (tmp_path / "claim-baselines.md").read_text().count("agrees") == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [(runner.Args(("optimum", "chess")), "no claim 'chess'"), (runner.Args(seeds=2, results=STORED), "fixed seeds")],
)
def test_bad_input_is_refused_before_any_run(args, message):
    with pytest.raises(UserError, match=message):
        runner.main(args)
