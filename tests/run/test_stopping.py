"""A run that is stopped by a signal or by an error keeps its finished work, and a resume completes it."""

import importlib
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from processes import as_main, fork
from support import ROOT, assert_same_run, command

import grpo
from benchmark.lab.runs import metrics, tensors, train
from benchmark.lib.files import read_jsonl
from common import launch, ranks
from common.errors import UserCodeError
from common.run.checkpoints import step_folders

REWARD = """
import os, signal, zlib

def judge(completion_ids, answer, trainer_state, **_):
    '''Fails on the last rank as FAULT says: how, and at which of its calls.'''
    how, _, call = os.environ.get("FAULT", "").partition(" ")
    os.environ["CALLS"] = str(int(os.environ.get("CALLS", 0)) + 1)
    if call == os.environ["CALLS"] and int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1)):
        if how == "raise":
            raise ConnectionError("the judge is down")
        os.kill(os.getpid(), signal.SIGTERM)
    return [zlib.crc32(bytes(ids)) % 100 / 100 for ids in completion_ids]
"""
MOVE = """
            with torch.no_grad():
                for ours, theirs in zip(reference.parameters(), policy.parameters(), strict=True):
                    ours.lerp_(theirs, 0.5)
"""


@pytest.fixture(scope="module")
def judged(small, tmp_path_factory):
    path = tmp_path_factory.mktemp("judge") / "judge.py"
    path.write_text(REWARD)
    return partial(small, "grpo", reward=f"{path}:judge", save_every=0, resume=True, max_new_tokens=4)


@pytest.fixture
def stopped(monkeypatch):
    """Makes a run in this process that the judge stops."""
    monkeypatch.setenv("CALLS", "0")

    def make(script, flags, how, call):
        os.environ["CALLS"] = "0"
        with monkeypatch.context() as patch, pytest.raises(UserCodeError if how == "raise" else SystemExit) as caught:
            patch.setenv("FAULT", f"{how} {call}")
            train(script, **flags)
        assert how == "raise" or caught.value.code == 128 + signal.SIGTERM
        return Path(flags["output_dir"])

    return make


def saved(folder):
    return list(step_folders(Path(folder, "checkpoints")))


@pytest.mark.parametrize(("how", "call", "step"), [("signal", 5, 2), ("raise", 3, 1)])
def test_a_resume_makes_the_evaluation_that_was_cut_short(judged, stopped, data, how, call, step):
    options = {"eval_dataset": data["text"], "eval_every": 1}
    flags, unbroken = judged(**options), train("grpo", **judged(**options))
    run = stopped("grpo", flags, how, call)
    assert saved(run) == [step] and "eval/reward/mean" not in metrics(run)[step]
    for _ in range(2):
        assert_same_run(train("grpo", **flags), unbroken, 2)
        assert read_jsonl(run / "eval_rollouts.jsonl") == read_jsonl(unbroken / "eval_rollouts.jsonl")
    assert "Last evaluation, after step 2" in (run / "model/README.md").read_text()


def test_an_export_without_training_can_be_queued_again(judged):
    flags = judged(steps=0, export_dtype="bfloat16")
    for _ in range(2):
        assert (train("grpo", **flags) / "model/model.safetensors").exists()


@pytest.fixture
def moving(tmp_path, monkeypatch):
    """Writes a grpo.py that carries its reference, and moves it after each update."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(name):
        text = (ROOT / "grpo.py").read_text().replace("order=task.order)", "order=task.order, reference=reference)")
        place = "\n        if due(step, args.eval_every)"
        assert text.count(place) == 1
        (tmp_path / f"{name}.py").write_text(text.replace(place, MOVE.rstrip() + place))
        importlib.invalidate_caches()
        return str(tmp_path / f"{name}.py")

    return make


@pytest.mark.slow
def test_one_ranks_error_saves_a_sharded_reference_that_any_ranks_can_load(judged, moving):
    script, flags = (
        moving(
            "moves_last",
        ),
        judged(steps=3, parallel="fsdp"),
    )
    main = partial(as_main, [script, *command("grpo", **flags)[1:]])
    result = fork(main, ranks=2, env={"FAULT": "raise 3", "CALLS": "0"})
    assert result.returncode == 1 and result.stderr.count("error: The reward judge raised ConnectionError") == 1
    assert result.stderr.count("Traceback") == 1 and saved(run := flags["output_dir"]) == [2]

    # With no learning rate the policy stands still, so the move of step 3 can be computed from the checkpoint.
    before, whole = tensors(run, 2), shutil.copytree(run, run + "-whole")
    train("moves_last", **flags | {"output_dir": whole, "parallel": "ddp", "learning_rate": 0.0})
    assert fork(partial(as_main, [*main.args[0], "--learning-rate", "0"]), ranks=2).returncode == 0
    for folder in run, whole:
        after = tensors(folder, 3)
        for key in (key for key in before if key.startswith("weights/")):
            carried = key.replace("weights/", "modules/reference/")
            assert not torch.equal(before[carried], before[key])
            assert torch.equal(after[carried], before[carried].lerp(before[key], 0.5))


SIGNAL_IN_STEP_2 = """
            if episode.seed[1] == 2:
                __import__("os").kill(__import__("os").getpid(), 15)
            episode.append("""


def test_a_signal_during_sampling_saves_a_sharded_moving_reference(judged, moving):
    script, flags = (
        Path(
            moving(
                "signals",
            )
        ),
        judged(steps=3, parallel="fsdp"),
    )
    script.write_text(script.read_text().replace("\n            episode.append(", SIGNAL_IN_STEP_2))
    result = fork(partial(as_main, [str(script), *command("grpo", **flags)[1:]]), ranks=2)
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    assert saved(flags["output_dir"]) == [1]


def signal_during_the_update(step):
    original = grpo.optimizer_step

    def signalling(*inputs):
        if inputs[-1] == step:
            os.kill(os.getpid(), signal.SIGTERM)
        original(*inputs)

    return signalling


@pytest.mark.parametrize("script", ["grpo", "gpo"])
def test_an_update_that_has_begun_is_finished_and_its_export_waits_for_the_resume(light, monkeypatch, script):
    options = {"steps": 3, "export_every": 2, "resume": True} | ({"epochs": 2} if script == "grpo" else {})
    flags, unbroken = light(script, **options), train(script, **light(script, **options))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        patch.setattr(f"{script}.optimizer_step", signal_during_the_update(2))
        train(script, **flags)
    assert saved(flags["output_dir"]) == [2] and not Path(flags["output_dir"], "models").exists()
    assert_same_run(run := train(script, **flags), unbroken, 3)
    exports = [(folder / "models/step-000002/model.safetensors").read_bytes() for folder in (run, unbroken)]
    assert exports[0] == exports[1]


def signal_in_micro_batch(script, step, number):
    """On the last rank alone. Fails if another micro-batch follows."""
    module, seen = importlib.import_module(script), []
    name = f"{script}_loss"
    loss, update = getattr(module, name), module.update

    def signalling(*inputs, **named):
        seen.append(True)
        assert len(seen) <= number
        if len(seen) == number and ranks.rank() == ranks.world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(*inputs, **named)

    def watched(*inputs):
        setattr(module, name, signalling if inputs[-1] == step else loss)
        update(*inputs)

    module.update = watched


def launched(script, words):
    module = importlib.import_module(script)
    sys.argv = words
    launch(module.main, module.Args)


@pytest.mark.parametrize(("script", "world"), [("ppo", None), ("gpo", None), ("rloo", 2)])
def test_an_update_ends_between_micro_batches_and_the_step_before_is_saved(light, script, world):
    options = {"steps": 3, "micro_batch_tokens": 48, "resume": True} | ({"parallel": "fsdp"} if world else {})
    flags = light(script, **options)
    calls = partial(signal_in_micro_batch, script, 3, 2), partial(launched, script, command(script, **flags))
    result = fork(*calls, ranks=world)
    assert result.returncode == 128 + signal.SIGTERM and saved(flags["output_dir"]) == [2], result.stderr
    if not world:
        assert_same_run(train(script, **flags), train(script, **light(script, **options)), 3)


@pytest.mark.parametrize(("function", "steps"), [("prepare", [1]), ("optimizer_step", [])])
def test_any_error_saves_the_step_before_unless_the_weights_have_changed(light, monkeypatch, function, steps):
    flags, original, calls = light("grpo"), getattr(grpo, function), []

    def failing(*inputs):
        calls.append(original(*inputs))
        if len(calls) == 2:
            raise MemoryError
        return calls[-1]

    monkeypatch.setattr(grpo, function, failing)
    with pytest.raises(MemoryError):
        train("grpo", **flags)
    assert saved(flags["output_dir"]) == steps


@pytest.mark.parametrize("fails", [False, True])
def test_weights_and_biases_learns_whether_the_run_failed(judged, stopped, monkeypatch, fails):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    if fails:
        stopped("grpo", judged(track=True), "raise", 2)
    else:
        train("grpo", **judged(track=True))
    wandb.init.return_value.finish.assert_called_once_with(exit_code=int(fails))
