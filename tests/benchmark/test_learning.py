"""The manual shows the stored runs, a sweep reuses only its own runs, and a rerun is judged fairly."""

import dataclasses
import importlib
import json
import random
import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import processes  # noqa: F401, has the sweep's processes forked from the tests' server
import pytest
from support import DIGITS, ROOT

from benchmark import learning, lines, lockstep, logprobs, speed, step_profile
from benchmark.lab import pages, reruns, store
from benchmark.lab.experiments import EXPERIMENTS, REWARD, SCRIPTS, Experiment
from benchmark.lab.store import Results, StoreFlags
from benchmark.lib.files import STORED, markdown, read_jsonl, write_jsonl
from common.errors import UserError
from examples import parity as example


def test_the_manuals_tables_and_plots_are_those_of_the_stored_runs(monkeypatch):
    tables, plots = {}, []
    for module in (pages, speed, step_profile, logprobs, lockstep, lines):
        monkeypatch.setattr(module, "publish", lambda _, name, *table: tables.update({name: markdown(*table)}))
    monkeypatch.setattr(pages, "draw", lambda _, path: plots.append(path))
    pages.write()
    speed.main(speed.Args(results=STORED, reprint=True))
    lines.main(StoreFlags(results=STORED))
    step_profile.main(step_profile.Args(results=STORED, reprint=True))
    logprobs.main(logprobs.Args(results=STORED, reprint=True))
    lockstep.main(StoreFlags(results=STORED, reprint=True))
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), STORED / "README.md"))
    for name, text in tables.items():
        assert manual.count(f"<!-- table: {name} -->\n{text}<!-- end -->") == manual.count(f"table: {name} -->") > 0
    assert set(plots) == set(STORED.glob("*.png")) and all(f"results/{path.name})" in manual for path in plots)
    assert sum(path.stat().st_size for path in STORED.rglob("*.*")) < 4e6


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_stored_command_still_means_the_same_flags(script):
    """If this fails, rerun the results that the new default alters, and then update defaults.json."""
    then = json.loads((STORED / "defaults.json").read_text())[script]
    flags = dataclasses.fields(importlib.import_module(script).Args)
    today = json.loads(json.dumps({flag.name: flag.default for flag in flags}))
    assert {name: today.get(name) for name in then} == then


def all_rows_by_default(command):
    """Some stored runs were scored by a benchmark.evaluate that needed no flag to cover all rows."""
    return command.replace(" --eval-prompts None", "")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_run_is_stored_and_was_made_by_todays_commands(name):
    experiment, stored = EXPERIMENTS[name], Results(STORED / "learning", name)
    for arm, commands in experiment.arms.items():
        if name == "defaults" and arm != "grpo":  # the manual shows `make demo` alone
            continue
        for seed in experiment.seeds_of(arm):
            run = stored.stored(f"{arm} {seed}")
            expected = reruns.literal([*experiment.setup, *commands], ROOT / "runs/benchmark" / name, arm, seed)
            assert [*map(all_rows_by_default, run["flags"])] == [*map(all_rows_by_default, expected)]
            assert run["commit"].isalnum() and run["cpu_seconds"] > 0


def test_a_sweep_goes_on_where_it_stopped_and_reuses_no_run_of_other_code_or_flags(model, data, tmp_path, monkeypatch):
    command = f"grpo.py --model {model()} --dataset {data['text']} --reward {DIGITS} --max-new-tokens 3 --seed $seed"

    def made(*seeds, steps=1):
        arms = {"mine": [f"{command} --steps {steps} --output-dir $run"]}
        results = Results(tmp_path, "runs")
        before = len(read_jsonl(results.path)) if results.runs else 0
        reruns.make_missing(
            Experiment(arms, {"length/mean": ""}), ["mine"], seeds, results, tmp_path / "a b", workers=1
        )
        return [run["name"] for run in read_jsonl(results.path)[before:]]

    with pytest.raises(UserError, match="(?s)--seed -1.*failed"):
        made(-1, 0)
    assert made(0, 1) == ["mine 1"]
    assert made(0, steps=2) == ["mine 0"]
    assert len(Results(tmp_path, "runs").stored("mine 0")["curves"]["length/mean"]) == 2

    edited = tmp_path / "edited"
    for part in ("common", "examples", "benchmark"):
        shutil.copytree(ROOT / part, edited / part, ignore=shutil.ignore_patterns("__pycache__", "results"))
    for script in SCRIPTS:
        shutil.copy(ROOT / f"{script}.py", edited)
    monkeypatch.setattr(store, "ROOT", edited)
    assert made(1) == []
    (edited / "grpo.py").write_text((ROOT / "grpo.py").read_text().replace("loss = loss +", "loss = loss -"))
    assert made(1) == ["mine 1"]


def test_a_users_folder_or_table_of_the_same_name_is_refused_and_kept(tmp_path):
    args = learning.Args(("parity:grpo",), seeds=1, results=tmp_path)
    for path in tmp_path / "parity/grpo-30/metrics.jsonl", tmp_path / "parity.csv":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        with pytest.raises(UserError, match="(grpo-30|parity.csv) exists"):
            learning.main(args)
        assert path.read_text() == "mine"


@pytest.mark.parametrize("change", [{"code": "edited"}, {"flags": ["python grpo.py --seed 31"]}])
def test_a_reprint_does_not_pool_seeds_of_other_code_or_flags(tmp_path, change):
    runs = [run | change if run["name"] == "rloo 31" else run for run in read_jsonl(STORED / "learning/parity.jsonl")]
    (tmp_path / "learning").mkdir()
    write_jsonl(tmp_path / "learning/parity.jsonl", runs)
    with pytest.raises(UserError, match="differ in their code or flags"):
        learning.main(learning.Args(("parity:rloo",), seeds=2, results=tmp_path, reprint=True))


def test_no_benchmark_reuses_the_stored_runs_by_default():
    assert all(module.Args().results.parts[0] == "runs" for module in (learning, speed, logprobs))


REPRODUCED = int(re.search(r"parity:gpo --seeds (\d+)", (ROOT / "Makefile").read_text())[1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_make_reproduce_accepts_any_of_the_stored_seeds_and_fails_half_their_gain(script):
    runs = pages.stored_line("parity", script).runs
    stored = learning.gains(runs, REWARD).mean()
    for chosen in combinations(runs, REPRODUCED):
        gains = learning.gains(chosen, REWARD)
        low, high = learning.allowed(runs, REWARD, len(gains))
        assert learning.verdict(gains.mean(), stored, low, high) == "agrees"
        assert learning.verdict(gains.mean() / 2, stored, low, high) == "DISAGREES"


@pytest.mark.parametrize(("ends", "counted"), [((0.4, 0.3, -0.1), [0.4, 0.3]), ((0.4, -0.1, -0.1), [0.4, -0.1, -0.1])])
def test_one_collapse_in_three_seeds_is_left_out_and_two_count(ends, counted):
    assert learning.gains([{REWARD: [(0, 0), (1, end)]} for end in ends], REWARD).tolist() == counted


def test_a_range_that_accepts_half_the_gain_shows_no_agreement():
    assert learning.verdict(0.3, 0.3, 0.1, 0.5) == "too few seeds to tell"


def test_healthy_reruns_fail_at_the_stated_rate(monkeypatch):
    monkeypatch.setattr(learning, "FALSE_ALARMS", 0.1)
    failures = []
    for gains in np.random.default_rng(0).normal(0.35, 0.03, size=(1500, 12)):
        low, high = learning.allowed([{REWARD: [(0, 0), (1, gain)]} for gain in gains[:10]], REWARD, 2)
        failures.append(not low < gains[10:].mean() < high)
    assert np.mean(failures) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("name", ["parity", "gym"])
def test_a_rerun_that_learns_nothing_exits_with_a_message(tmp_path, capsys, name):
    runs, metric = read_jsonl(STORED / f"learning/{name}.jsonl"), next(iter(EXPERIMENTS[name].metrics))
    args = learning.Args((f"{name}:rloo",), seeds=2, results=tmp_path, reprint=True)
    (tmp_path / "learning").mkdir()
    write_jsonl(tmp_path / f"learning/{name}.jsonl", runs)
    learning.main(args)
    assert "| RLOO, yours | 2 |" in capsys.readouterr().out and (tmp_path / f"{name}.png").exists()
    for run in runs:
        run["curves"][metric] = [[step, 0.6 - step / 1000] for step, _ in run["curves"][metric]]
    write_jsonl(tmp_path / f"learning/{name}.jsonl", runs)
    with pytest.raises(SystemExit, match="outside what the stored spread allows"):
        learning.main(args)


@pytest.mark.parametrize(("spec", "message"), [("parity:dpo", "no arm 'dpo'"), ("chess", "no experiment 'chess'")])
def test_an_unknown_name_is_refused_before_any_run(spec, message):
    with pytest.raises(UserError, match=message):
        learning.main(learning.Args(("parity:rloo", spec), results=Path("/nonexistent/results")))


def test_parity_is_right_and_its_held_out_inputs_are_never_shown():
    held_out = {example.row(number)["prompt"] for number in example.HELD_OUT}
    assert len(held_out) == 256 and not set(example.HELD_OUT) & set(example.SEEN)
    random.seed(0)
    shown = [
        (prompt, reply.removesuffix("<end>")) for (prompt, _), (reply, _) in (example.example() for _ in range(999))
    ]
    assert all(
        reply.endswith("odd" if prompt.count("1") % 2 else "even") and prompt not in held_out for prompt, reply in shown
    )
    assert 200 < sum(len(reply) > 15 for _, reply in shown) < 300
