"""What a released version stored still opens. tests/formats has a folder for each format version."""

import dataclasses
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, contents, train_from_words

import ppo
from benchmark.lab import naive
from benchmark.lab.runs import metrics, tensors, train, weights
from common.errors import UserError
from common.run.arguments import parse
from common.run.checkpoints import FORMAT_VERSION

# The flags that made the stored run, from inside its folder, with steps=2.
FLAGS = {"model": "start", "dataset": "rows.jsonl", "reward": "overlong", "output_dir": "run", "save_rollouts": True}
FLAGS |= {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 10, "learning_rate": 1e-3}
FLAGS |= {"train_layers": 1, "kl_target": 0.1, "scale_rewards": "running"}
FLAGS |= {"normalize_values": False, "warmup_steps": 0}


def test_every_format_version_is_stored():
    assert sorted(int(path.name) for path in ROOT.glob("tests/formats/*")) == list(range(1, FORMAT_VERSION + 1))


def test_a_stored_run_resumes_and_its_files_load(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored"))
    before, stored = metrics("run"), weights("run", 2)
    for name, weight in naive.load("run/model").named_parameters(prefix="model"):
        assert name not in stored or torch.equal(weight, stored[name])
    options = {"steps": 1, "prompts_per_step": 4, "kl_coef": 0.1}  # a KL term keeps the groups of equal rewards
    offline = train("gpo", model="run/model", dataset="run/rollouts.jsonl", output_dir="gpo", **options)
    assert metrics(offline)[0]["completion_tokens"] == sum(row["completion_tokens"] for row in before)

    train("ppo", **FLAGS, steps=3, resume=True)
    assert metrics("run")[:2] == before
    train("ppo", **FLAGS | {"output_dir": "unbroken"}, steps=3)
    assert metrics("run")[2] == pytest.approx(metrics("unbroken")[2], rel=1e-2, abs=1e-4)
    assert {value.item() for key, value in tensors("run", 3).items() if key.endswith("/step")} == {6}


@pytest.mark.parametrize(
    ("script", "flags"),
    [("grpo", {"dataset": "rows.jsonl", "group_size": 2, "max_new_tokens": 4}), ("gpo", {"dataset": "pairs.jsonl"})],
)
def test_an_earlier_releases_run_resumes_on_other_rows_with_one_warning(tmp_path, monkeypatch, capsys, script, flags):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored") / "chat")
    flags = flags | {"model": "../start", "prompts_per_step": 2, "lora_rank": 1, "output_dir": script, "resume": True}
    flags["lora_targets"] = ("all-linear",)
    data = Path(flags["dataset"])
    rows = data.read_text().splitlines(keepends=True)
    data.write_text(rows[0] * 7)
    before = json.loads(Path(script, "config.json").read_text())["fingerprints"]
    assert len(metrics(train(script, **flags, steps=2))) == 2
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "earlier release" in line]
    assert f"gave {len(rows)} rows" in warning and "gives 7 now" in warning
    assert json.loads(Path(script, "config.json").read_text())["fingerprints"].items() >= before.items()
    data.write_text("".join(rows))
    assert len(metrics(train(script, **flags, steps=3))) == 3


@pytest.mark.parametrize(("version", "script"), [("2", "replay"), ("3", "rloo")])
def test_a_stored_run_resumes_as_if_it_had_not_stopped(tmp_path, monkeypatch, capsys, recipe, version, script):
    """The run of version 2 was made by the Replay fork of docs/forking.md, so it carries episodes."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats", tmp_path / "stored") / version)
    recipe("replay", name="replay")
    flags = {"model": "../1/start", "dataset": "../1/rows.jsonl", "reward": "overlong", "save_rollouts": True}
    flags |= {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 10, "learning_rate": 1e-3}
    flags |= {"holdout": 1, "steps": 3} | ({"kl_coef": 0.1, "loss_type": "grpo"} if script == "replay" else {})
    before, stored = metrics("run"), weights("run", 2)
    for name, weight in naive.load("run/model").named_parameters(prefix="model"):
        assert torch.equal(weight, stored[name])
    train(script, **flags, output_dir="run", resume=True)
    assert "earlier release" not in capsys.readouterr().out
    train(script, **flags, output_dir="unbroken")
    assert metrics("run")[:3] == before
    resumed, unbroken = ({k: x for k, x in metrics(run)[3].items() if x is not None} for run in ("run", "unbroken"))
    assert resumed == pytest.approx(unbroken, rel=1e-2, abs=1e-4)


def test_a_config_without_lora_targets_or_a_holdout_had_all_linear_and_none(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored") / "chat")
    with pytest.raises(UserError, match="--holdout was 0, and is now 1"):
        train_from_words("grpo", output_dir="grpo", resume=True, holdout=1)
    for steps in (2, 3):  # the second resume finds the targets on record
        run = train_from_words("grpo", output_dir="grpo", resume=True, steps=steps)
        assert json.loads((run / "config.json").read_text())["lora_targets"] == ["all-linear"]


def test_a_run_without_its_script_goes_on_under_a_forks_name_but_not_another_algorithm(tmp_path, monkeypatch, fork):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored"))
    with pytest.raises(UserError, match="the script was ppo"):
        train(fork("grpo"), model="start", output_dir="run", resume=True)
    assert len(metrics(train(fork("ppo"), **FLAGS, steps=3, resume=True))) == 3


@pytest.mark.parametrize(("version", "script"), [("1", "ppo"), ("2", "replay"), ("3", "rloo")])
def test_a_stored_run_resumes_with_its_own_flags(tmp_path, monkeypatch, recipe, version, script):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats", tmp_path / "stored") / version)
    recipe("replay", name="replay")
    last = metrics(train_from_words(script, output_dir="run", resume=True, steps=3))[-1]
    assert (last["step"], last["learning_rate"]) == (3, 1e-3) and "reward/overlong/mean" in last


@pytest.mark.parametrize(("script", "flag", "old"), [("grpo", "loss_type", "grpo"), ("gpo", "divide_by_length", True)])
def test_a_stored_run_keeps_the_loss_that_it_began_with(tmp_path, monkeypatch, script, flag, old):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored") / "chat")
    config = json.loads((train_from_words(script, output_dir=script, resume=True, steps=2) / "config.json").read_text())
    assert config[flag] == old != getattr(importlib.import_module(script).Args, flag)


def test_a_stored_run_of_ppo_keeps_its_critic_and_its_export_which_may_be_edited(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored"))
    before = contents("run")
    train_from_words("ppo", output_dir="run", resume=True)
    assert contents("run") == before | {Path("run/.lock"): b""}
    card = Path("run/model/README.md").read_text()
    config = json.loads((train_from_words("ppo", output_dir="run", resume=True, steps=3) / "config.json").read_text())
    assert (config["normalize_values"], config["warmup_steps"]) == (False, 0)
    assert Path("run/model.earlier-1/README.md").read_text() == card != Path("run/model/README.md").read_text()


def test_a_fork_without_a_newer_flag_takes_an_older_runs_config(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored"))
    fields = [(x.name, x.type, x.default) for x in dataclasses.fields(ppo.Args) if x.name != "normalize_values"]
    assert parse(dataclasses.make_dataclass("Args", fields), ["--config", "run"]).kl_target == 0.1
    assert not parse(ppo.Args, ["--config", "run"]).normalize_values
