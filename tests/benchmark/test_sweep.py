"""A sweep goes on after an interruption, and reuses only runs of the same code, flags and files."""

import json
import os
import shutil

import processes  # noqa: F401, has the sweep's processes forked from the tests' server
import pytest
from support import assert_same_run

from benchmark import sweep
from benchmark.lab.runs import metrics
from benchmark.lib.arms import read_arms
from benchmark.lib.scripts import find
from common.errors import UserError

FORK = """import sys
sys.path.insert(0, "lib")
import grpo
from common import launch
from knobs import SIGN

plain = grpo.group_advantages
grpo.group_advantages = lambda *inputs: SIGN * plain(*inputs)
launch(grpo.main, grpo.Args)
"""
REWARD = """import os, pathlib, signal

def score(completions, trainer_state, **_):
    marker = pathlib.Path("interrupt")
    if marker.exists() and trainer_state.global_step == 1:
        pid = int(marker.read_text())
        marker.unlink()
        os.kill(pid, signal.SIGTERM)
        signal.pause()
    return [len(text) for text in completions]
"""


@pytest.fixture
def run(model, data, tmp_path, monkeypatch):
    """Sweeps in a user's folder. Returns the folders that are new."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    for name, text in {"mine.py": FORK, "lib/knobs.py": "SIGN = -1", "reward.py": REWARD}.items():
        (tmp_path / name).write_text(text)
    shutil.copy(data["text"], "rows.jsonl")
    task = f"--model {model()} --dataset rows.jsonl --reward reward.py:score --steps 2 --max-new-tokens 4"

    def make(words):
        before = set(tmp_path.glob("runs/*/*"))
        sweep.main(sweep.parse(f"{words} {task} --prompts-per-step 2".split()))
        return sorted(set(tmp_path.glob("runs/*/*")) - before)

    return make


def test_scripts_times_values_times_seeds(run):
    folders = run("mine.py grpo.py --vary mask-truncated true false --seeds 4 5 --workers 2")
    arms, notes = read_arms(folders)
    assert not notes and [sorted(arm.seeds) for arm in arms] == [[4, 5]] * 4
    in_order = [f"{x} mask_truncated={y}" for x in ("mine", "grpo") for y in (True, False)]
    assert [arm.label for arm in arms] == in_order  # so the plot's baseline is the first script that was named


def test_a_fork_that_is_still_an_exact_copy_does_not_replace_its_parent(run):
    shutil.copy(find("grpo.py"), "same.py")
    assert [folder.name.partition("_")[0] for folder in run("grpo.py same.py --seeds 0")] == ["grpo", "same"]


def test_any_change_makes_a_new_run_and_deletes_none(run, tmp_path):
    (first,) = run("mine.py --seeds 0")
    written = (first / "command-0.log").stat().st_mtime_ns
    assert run("mine.py --seeds 0") == []
    for name in "lib/knobs.py", "reward.py", "rows.jsonl":
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\n")
        assert len(run("mine.py --seeds 0")) == 1, name
    assert len(run("mine.py --seeds 0 --temperature 0.9")) == 1
    assert (first / "command-0.log").stat().st_mtime_ns == written
    config = json.loads((first / "config.json").read_text())
    assert config["script"] == "mine" and config["versions"].keys() >= {"knobs.py", "grpo.py"}
    assert [path.read_text() for path in first.glob("code/knobs-*.py")] == ["SIGN = -1"]


def test_an_interrupted_sweep_goes_on_from_the_checkpoint(run, tmp_path):
    (tmp_path / "interrupt").write_text(str(os.getpid()))
    with pytest.raises(KeyboardInterrupt):
        run("grpo.py --seeds 0 1")
    first, second = sorted(tmp_path.glob("runs/sweep/*"))
    assert len(metrics(first)) == 1 and not any(second.glob("*.log"))
    assert run("grpo.py --seeds 0 1") == [] and "Resuming after step 1" in (first / "command-0.log").read_text()
    assert_same_run(first, *run("grpo.py --seeds 0 --output-dir runs/unbroken"), 2)


def test_an_edit_during_the_sweep_starts_no_run(run, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD + "\npathlib.Path('lib/knobs.py').write_text('SIGN = 2')")
    with pytest.raises(UserError, match="changed during the sweep"):
        run("mine.py --seeds 0 1")
    assert [(folder / "config.json").exists() for folder in sorted(tmp_path.glob("runs/*/*"))] == [True, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("grpo.py --vary epochs 1 0", "--epochs must"),
        ("grpo.py --seed 1", "Use --seeds"),
        ("nothing.py", "not a Python"),
    ],
)
def test_bad_input_is_refused_before_any_run(run, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        run(words)
    assert not (tmp_path / "runs").exists()
