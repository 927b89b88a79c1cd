"""A resume goes on with the run's own flags and files, starts no code by itself, and destroys nothing."""

import json
import math
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import assert_same_run, contents, function, train_from_words

import grpo
from benchmark import evaluate
from benchmark.lab.runs import metrics, train
from benchmark.lib.arms import read_arms
from benchmark.lib.files import read_jsonl, write_jsonl
from common import Run
from common.errors import UserError
from common.run.arguments import parse
from common.run.checkpoints import step_folders


def config(run):
    return json.loads(Path(run, "config.json").read_text())


def steps_in(folder):
    return sorted(step_folders(Path(folder)))


def test_a_resume_keeps_every_flag_and_needs_the_users_code_named(small):
    options = {"lora_rank": 2, "lora_targets": ("q_proj",), "system_prompt": "None"}
    run, unbroken = (train("grpo", **small("grpo", steps=steps, **options)) for steps in (2, 4))
    with pytest.raises(UserError, match="never starts code") as refusal:
        train_from_words("grpo", output_dir=run, resume=True, steps=4)
    words = shlex.split(str(refusal.value).splitlines()[-1])
    train("grpo", **vars(parse(grpo.Args, words[words.index("--output-dir") :])))
    assert_same_run(run, unbroken, 4)
    assert steps_in(run / "checkpoints") == [1, 2, 3, 4]


@pytest.mark.parametrize("flag", ["reward", "tools", "env"])
def test_a_folder_starts_no_code_but_a_named_config_may(tmp_path, flag):
    (tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(): ...")
    spec = f"{tmp_path}/model.py:f"
    stored = {"id": "0", "script": "grpo", "trust_remote_code": True, "reward": ["answer"]}
    stored[flag] = spec if flag == "env" else [spec]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    for flags, from_run in (grpo.Args, None), (evaluate.Args, evaluate.from_run):
        with pytest.raises(UserError, match=f"--{flag} {spec}$"):
            parse(flags, ["--output-dir", str(tmp_path), *["--resume"] * (not from_run)], from_run)
    assert not (tmp_path / "ran").exists()
    args = parse(grpo.Args, ["--output-dir", str(tmp_path), "--resume", "--config", str(tmp_path)])
    assert spec in getattr(args, flag) and not args.trust_remote_code


def test_a_resume_from_another_directory_finds_the_same_files(light, model, data, tmp_path, monkeypatch):
    for name, seed in ("home", 0), ("elsewhere", 1):  # the same names, with other contents
        shutil.copytree(model("llama", seed), tmp_path / name / "start")
        shutil.copytree(model("qwen3", seed), tmp_path / name / "other")
        write_jsonl(tmp_path / name / "rows.jsonl", read_jsonl(data["text"])[seed:])
    monkeypatch.chdir(tmp_path / "home")
    options = {"model": "start", "reference": "other", "dataset": "rows.jsonl", "eval_dataset": "rows.jsonl"}
    options |= {"reward": "overlong", "eval_every": 1}
    run, unbroken = (train("grpo", **light("grpo", steps=steps, **options)) for steps in (1, 2))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_same_run(train_from_words("grpo", output_dir=run, resume=True, steps=2), unbroken, 2)
    assert config(run)["earlier"] == [{"until_step": 1, "flags": {"steps": 1}}]


def test_a_changed_reward_or_evaluation_file_is_named_and_both_hashes_are_kept(light, data, tmp_path, capsys):
    reward, rows = tmp_path / "mine.py", Path(shutil.copy(data["text"], tmp_path))
    reward.write_text("def f(completions):\n    return [len(x) for x in completions]\n")
    flags = light("grpo", reward=f"{reward}:f", eval_dataset=str(rows), steps=1, resume=True)
    before = config(train("grpo", **flags))["versions"]
    for path in reward, rows:
        path.write_text(path.read_text() + "\n")
    after = config(train("grpo", **flags | {"steps": 2}))
    assert capsys.readouterr().out.count("has changed since the earlier run") == 2
    assert after["earlier"][0]["files"] == {str(path): before[str(path)] for path in (reward, rows)}
    assert all(after["versions"][str(path)] != before[str(path)] for path in (reward, rows))


@pytest.mark.parametrize("change", [{"steps": 0}, {"export_every": 0}, {"learning_rate": 0.5}], ids=str)
def test_exports_after_the_last_checkpoint_stay_unless_they_are_made_again(light, change):
    flags = light("grpo", export_every=1, resume=True)
    run = train("grpo", **flags)
    for name in ("checkpoints", "model"):  # as after a SIGKILL
        shutil.rmtree(run / name)
    before = contents(run)
    with pytest.raises(UserError, match="step-000002 is newer than the last checkpoint"):
        train("grpo", **flags | change)
    assert contents(run) == before
    (run / "models/step-000001/model.safetensors").write_text("stale")
    assert (train("grpo", **flags) / "models/step-000001/model.safetensors").stat().st_size > 99


def test_a_final_model_is_not_replaced_by_an_earlier_steps(small):
    flags = small("grpo", resume=True)
    shutil.rmtree(train("grpo", **flags) / "checkpoints/step-000002")
    with pytest.raises(UserError, match="model is newer than the last checkpoint"):
        train("grpo", **flags | {"steps": 1})


@pytest.mark.parametrize(
    ("name", "link"),
    [*((name, os.symlink) for name in (".lock", "rollouts.jsonl", ".config.json.partial")), ("metrics.jsonl", os.link)],
)
def test_nothing_is_written_through_a_link(light, tmp_path, name, link):
    flags, other = light("grpo", steps=1, resume=True), tmp_path / "other"
    run = train("grpo", **flags)
    other.write_text("precious")
    (run / name).unlink(missing_ok=True)
    link(other, run / name)
    with pytest.raises(UserError, match=f"{name} is a link"):
        train("grpo", **flags | {"steps": 2})
    assert other.read_text() == "precious"


def test_a_run_that_ends_while_another_is_loading_is_not_continued_by_it(light, monkeypatch):
    flags, wrap = light("grpo", steps=1, resume=True), grpo.wrap

    def after_another_run(*inputs):
        monkeypatch.undo()
        train("grpo", **flags | {"system_prompt": "other"})
        return wrap(*inputs)

    monkeypatch.setattr(grpo, "wrap", after_another_run)
    with pytest.raises(UserError, match="Another run has written"):
        train("grpo", **flags | {"steps": 2})
    assert len(metrics(flags["output_dir"])) == 1


def test_a_run_that_failed_in_its_first_step_can_be_repeated_but_an_evaluation_is_kept(light, data, monkeypatch):
    flags = light("grpo", eval_dataset=data["text"], steps=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(grpo, "prepare", lambda *_: 1 / 0)
        train("grpo", **flags)
    assert [row["step"] for row in metrics(train("grpo", **flags | {"seed": 1}))] == [0, 1]
    train("grpo", **(flags := light("grpo", eval_dataset=data["text"], steps=0)))
    with pytest.raises(UserError, match="holds an earlier run"):
        train("grpo", **flags)


@pytest.mark.parametrize("reward", ["cancelled", "out_of_memory"])
def test_any_exception_of_a_reward_saves_the_last_step(light, reward):
    flags = light("grpo", steps=9, reward=function(reward))
    with pytest.raises(UserError, match=f"The reward {reward} raised"):
        train("grpo", **flags)
    assert steps_in(f"{flags['output_dir']}/checkpoints") == [2]


def test_a_checkpoint_is_written_after_a_quarter_of_an_hour(light, monkeypatch):
    minutes, log = [0], Run.log
    monkeypatch.setattr("common.run.saving.time", type("Clock", (), {"monotonic": lambda: 60 * minutes[0]}))
    monkeypatch.setattr(Run, "log", lambda *inputs: (log(*inputs), minutes.append(minutes.pop() + 6 * bool(inputs[1]))))
    assert steps_in(train("gpo", **light("gpo", steps=7)) / "checkpoints") == [3, 6, 7]


def overflowing(monkeypatch, steps):
    step = grpo.optimizer_step

    def spoiled(policy, *inputs):
        if inputs[-1] in steps:
            next(policy.parameters()).grad.fill_(math.inf)
        step(policy, *inputs)

    monkeypatch.setattr(grpo, "optimizer_step", spoiled)


def test_three_skipped_steps_in_a_row_fail_and_leave_the_checkpoint_from_before(small, monkeypatch):
    overflowing(monkeypatch, {2, 3, 5, 6, 7})
    flags = small("grpo", steps=9, keep_checkpoints=1, export_every=1)
    with pytest.raises(UserError, match="diverged at step 7.*step-000004"):
        train("grpo", **flags)
    run = Path(flags["output_dir"])
    assert steps_in(run / "checkpoints") == [4] and steps_in(run / "models") == [1, 2, 3, 4]
    assert not (run / "model").exists()


@pytest.mark.parametrize("options", [{}, {"save_every": 0, "export_every": 2}], ids=str)
def test_weights_that_are_not_finite_are_neither_saved_nor_exported(small, monkeypatch, options):
    step = grpo.optimizer_step

    def spoiled(policy, *inputs):
        step(policy, *inputs)
        if inputs[-1] == 2:
            next(policy.parameters()).data[-1, -1] = torch.nan

    monkeypatch.setattr(grpo, "optimizer_step", spoiled)
    flags = small("grpo", steps=9, **options)
    with pytest.raises(UserError, match="diverged at step 2: its weights are not finite"):
        train("grpo", **flags)
    assert [path.name for path in Path(flags["output_dir"]).glob("*/step-*")] == ["step-000001"] * (not options)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_finished_run_is_left_as_it_is(light, data, capsys, steps):
    flags = light("grpo", eval_dataset=data["text"], steps=steps, export_dtype="float32", resume=True)
    run = train("grpo", **flags)
    (run / "model/README.md").write_text("mine")
    (run / "model/model.gguf").write_text("mine")
    before = contents(run), {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    train("grpo", **flags | {"learning_rate": 0.5, "eval_samples": 2})
    assert before == (contents(run), {path: path.stat().st_mtime_ns for path in run.rglob("*")})
    assert "nothing is left to do" in capsys.readouterr().out


def test_another_export_of_a_finished_run_records_only_its_own_flags(light):
    flags = light("grpo", resume=True)
    train("grpo", **flags)
    run = train("grpo", **flags | {"export_dtype": "bfloat16", "learning_rate": 0.5})
    assert (config(run)["export_dtype"], config(run)["learning_rate"]) == ("bfloat16", flags["learning_rate"])
    assert config(run / "model")["dtype"] == "bfloat16" and "0.5," not in (run / "model/README.md").read_text()


@pytest.mark.parametrize("done", [0, 1])
def test_flags_that_gave_no_step_are_not_the_runs(light, monkeypatch, done):
    flags = light("grpo", reward="overlong", resume=True)
    del flags["temperature"]
    if done:
        train("grpo", **flags | {"steps": done})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(grpo, "prepare", lambda *_: 1 / 0)
        train_from_words("grpo", **flags, temperature=3)
    assert config(train_from_words("grpo", **flags))["temperature"] == 1


@pytest.mark.parametrize(
    ("file", "change"), [("config.json", {"rms_norm_eps": 0.1}), ("generation_config.json", {"eos_token_id": [1, 20]})]
)
def test_an_edit_of_the_starts_settings_is_refused_by_a_resume_and_a_repeat(light, model, tmp_path, file, change):
    start = Path(shutil.copytree(model(), tmp_path / "start"))
    flags = light("grpo", model=str(start), steps=1, resume=True)
    run = train("grpo", **flags)
    (start / file).write_text(json.dumps(json.loads((start / file).read_text()) | change))
    with pytest.raises(UserError, match="Cannot resume: --model is not .* config or its stop tokens"):
        train("grpo", **flags | {"steps": 2})
    with pytest.raises(UserError, match="Cannot repeat .*name --model"):
        train_from_words("grpo", config=run, output_dir=tmp_path / "again")
    assert metrics(train_from_words("grpo", config=run, output_dir=tmp_path / "again", model=start))


def test_a_repeat_refuses_other_rows_unless_they_are_named(light, data, tmp_path):
    rows = Path(shutil.copy(data["text"], tmp_path))
    run = train("grpo", **light("grpo", dataset=str(rows), steps=1))
    assert metrics(train_from_words("grpo", config=run, output_dir=tmp_path / "a", system_prompt="other"))
    write_jsonl(rows, read_jsonl(rows)[1:])
    with pytest.raises(UserError, match="Cannot repeat .*name --dataset"):
        train_from_words("grpo", config=run, output_dir=tmp_path / "b")
    assert metrics(train_from_words("grpo", config=run, output_dir=tmp_path / "b", dataset=rows))


def test_a_run_that_is_ended_early_gets_its_last_evaluation_and_keeps_it(light, data):
    flags = light("grpo", eval_dataset=data["text"], steps=9, resume=True)
    with pytest.raises(UserError, match="The reward cancelled raised"):
        train("grpo", **flags | {"reward": function("cancelled")})
    run = train("grpo", **flags | {"steps": 2})
    assert "eval/reward/mean" in metrics(run)[-1] and config(run)["steps"] == 2
    assert "Last evaluation, after step 2" in (run / "model/README.md").read_text()
    train("grpo", **flags | {"steps": 3})
    assert [row["step"] for row in read_jsonl(run / "eval_rollouts.jsonl")] == [0] * 5 + [2] * 5 + [3] * 5


@pytest.mark.parametrize("failed_run", [False, True])
def test_a_users_script_in_the_folder_is_not_overwritten(light, monkeypatch, tmp_path, failed_run):
    flags = light("grpo", output_dir=str(tmp_path))
    if failed_run:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(grpo, "prepare", lambda *_: 1 / 0)
            train("grpo", **flags)
    (tmp_path / "grpo.py").write_text("mine")
    with pytest.raises(UserError, match="would overwrite .*grpo.py"):
        train("grpo", **flags)
    assert (tmp_path / "grpo.py").read_text() == "mine"


@pytest.mark.parametrize("steps", [5, 9])
def test_the_step_before_a_divergence_is_saved_as_it_was(light, monkeypatch, steps):
    flags, unbroken = light("grpo", steps=steps, resume=True), train("grpo", **light("grpo", steps=4))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="diverged at step 5.*step-000002"):
        overflowing(patch, range(3, 9))
        train("grpo", **flags)
    assert read_arms([run := Path(flags["output_dir"])])[1] == [f"{run} failed. It diverged at step 5."]
    assert_same_run(train("grpo", **flags | {"steps": 4}), unbroken, 4)
    assert read_arms([run])[1] == []


def test_divergence_is_counted_in_steps_that_are_not_logged(light, monkeypatch):
    log = Run.log
    monkeypatch.setattr(Run, "log", lambda run, step, meter: step % 5 or log(run, step, meter))
    overflowing(monkeypatch, range(1, 11))
    with pytest.raises(UserError, match="diverged at step 3"):
        train("grpo", **light("grpo", steps=10))


def test_a_value_that_the_rollouts_cannot_hold_is_refused_and_the_step_before_is_saved(light):
    flags = light("grpo", steps=9, reward=function("logs_tuple_keys"))
    with pytest.raises(UserError, match="logs_tuple_keys gave log_extra .* which JSON cannot hold"):
        train("grpo", **flags)
    assert steps_in(f"{flags['output_dir']}/checkpoints") == [3]


def test_an_upgrade_that_reads_the_same_file_differently_resumes_with_a_warning(light, capsys):
    flags = light("gpo", steps=1, resume=True)
    stored = config(run := train("gpo", **flags))
    stored["fingerprints"]["dataset"] = "other"
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="Cannot resume: --dataset"):
        train("gpo", **flags | {"steps": 2})
    stored["versions"]["common"] = "earlier"
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="Cannot resume: --dataset"):
        train("gpo", **flags | {"steps": 2, "system_prompt": "other"})
    for steps in (2, 3):
        assert len(metrics(train("gpo", **flags | {"steps": steps}))) == steps
    assert capsys.readouterr().out.count("reads the same data differently") == 1


def test_a_run_goes_on_with_rewritten_rows_after_the_changelogs_step(light, data, tmp_path):
    rows = read_jsonl(data["text"])
    flags = light("grpo", dataset=write_jsonl(tmp_path / "rows.jsonl", rows), steps=1, resume=True)
    stored = config(run := train("grpo", **flags))
    write_jsonl(tmp_path / "rows.jsonl", [row | {"prompt": f"q: {row['prompt']}"} for row in rows])
    with pytest.raises(UserError, match="Cannot resume: --dataset"):
        train("grpo", **flags | {"steps": 2})
    del stored["fingerprints"]["dataset"]
    (run / "config.json").write_text(json.dumps(stored))
    assert [row["step"] for row in metrics(train("grpo", **flags | {"steps": 2}))] == [1, 2]
    assert "dataset" in config(run)["fingerprints"]
