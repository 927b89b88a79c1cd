"""benchmark.evaluate gives a run's own scores, unless a flag says otherwise."""

import os
from unittest.mock import Mock

import pytest
from support import function

import grpo
from benchmark import evaluate
from benchmark.lab.runs import metrics, train
from benchmark.lib.arms import read_arms
from benchmark.lib.command import flags
from benchmark.lib.curves import read_curves
from benchmark.lib.files import read_jsonl, write_jsonl
from common.errors import UserError
from common.run.arguments import parse


def scores(folder, **values):
    words = flags(output_dir=folder, reward=function("varied"), **values)
    evaluate.main(parse(evaluate.Args, words, evaluate.from_run))
    return {
        row["step"]: (row["eval/reward/mean"], row["eval/length/mean"])
        for row in read_jsonl(folder / "evaluation.jsonl")
    }


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "lora_alpha": 64.0}, {"name": "t5"}], ids=str)
def test_a_forks_run_gets_its_own_scores_for_every_export(light, recipe, data, options):
    held_out = {"eval_dataset": data["text"], "eval_prompts": 4, "eval_samples": 3, "eval_every": 2, "seed": 5}
    settings = light("grpo", **options, **held_out, steps=3, export_every=2, learning_rate=0.02)
    run = train(recipe("sapo"), **settings)
    own = {row["step"]: (row["eval/reward/mean"], row["eval/length/mean"]) for row in metrics(run) if row["step"] != 1}
    assert scores(run, model=settings["model"]) == own and len(set(own.values())) == 3


def test_scores_under_other_flags_are_not_pooled(light, data):
    runs = [train("grpo", **light("grpo", steps=1, eval_dataset=data["text"], seed=seed)) for seed in range(3)]
    scores(runs[1]), scores(runs[2], eval_greedy=True)
    assert [arm.label for arm in read_arms(runs)[0]] == ["grpo", "grpo scored with eval_greedy=True"]
    assert "benchmark.evaluate changed eval_greedy" in read_arms(runs[2:])[1][0]


def test_what_cannot_be_scored_is_refused_and_a_users_file_is_kept(light, model, data, tmp_path):
    with pytest.raises(UserError, match="not a run's folder"):
        scores(tmp_path, model=model())
    run = train("gpo", **light("gpo", steps=1))
    with pytest.raises(UserError, match="nothing to evaluate on"):  # and not the default task
        scores(run)
    (run / "evaluation.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(UserError, match="not from a run"):
        scores(run, eval_dataset=data["text"])
    assert read_jsonl(run / "evaluation.jsonl") == [{"mine": 1}]


def test_other_data_is_not_mixed_with_the_runs_holdout(light, data):
    run = train("grpo", **light("grpo", steps=1, holdout=2))
    assert scores(run, eval_dataset=data["text"]) == scores(run, eval_dataset=data["text"], holdout=0) != scores(run)
    (run / "evaluation.jsonl").write_text('{"step": 1, "mine": 1}\n')
    with pytest.raises(UserError, match="evaluation.jsonl exists"):
        scores(run)


def test_an_export_is_scored_under_its_own_step(light, data, monkeypatch):
    settings = light("grpo", eval_dataset=data["text"], resume=True)
    run = train("grpo", **settings)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(grpo, "evaluate", Mock(side_effect=MemoryError))
        train("grpo", **settings | {"steps": 4})
    assert metrics(run)[-1]["step"] == 4 and [*scores(run)] == [0, 2]
    train("grpo", **settings | {"steps": 4})
    assert read_curves(run)["eval/reward/mean"][-1] == (4, metrics(run)[-1]["eval/reward/mean"])


def test_a_start_that_was_trained_further_is_refused(light, data):
    first = light("grpo", steps=1, resume=True)
    start = str(train("grpo", **first) / "model")
    run = train("grpo", **light("grpo", model=start, lora_rank=2, steps=1, eval_dataset=data["text"]))
    train("grpo", **first | {"steps": 2})
    with pytest.raises(UserError, match="Cannot evaluate: --model is not what the run started with"):
        scores(run)


@pytest.mark.parametrize("script", ["grpo", "gpo"])
def test_a_holdout_that_may_have_been_trained_on_is_refused(light, data, tmp_path, script):
    rows = read_jsonl(data["text"])
    run = train(script, **light(script, dataset=write_jsonl(tmp_path / "rows.jsonl", rows), steps=1, holdout=2))
    assert scores(run, system_prompt="other", answer_column="prompt", holdout=1, max_new_tokens=9)
    with pytest.raises(UserError, match="Cannot evaluate: .*--holdout"):
        scores(run, holdout=3, max_new_tokens=9)
    write_jsonl(tmp_path / "rows.jsonl", rows[1:])
    with pytest.raises(UserError, match="Cannot evaluate: --dataset"):
        scores(run, max_new_tokens=9)


def test_a_read_only_folder_is_refused_before_a_model_is_loaded(light, data, monkeypatch):
    run = train("grpo", **light("grpo", steps=1, eval_dataset=data["text"]))
    monkeypatch.setattr(os, "access", lambda path, _: path != run)  # permissions would not stop root
    monkeypatch.setattr(evaluate, "Policy", None)
    with pytest.raises(UserError, match="is read-only"):
        scores(run)


def test_each_sets_score_is_printed(light, data, tmp_path, capsys):
    run = train("grpo", **light("grpo", steps=1, eval_dataset=data["text"]))
    scores(run, eval_dataset=[data["text"], write_jsonl(tmp_path / "harder.jsonl", [{"prompt": "say 7"}])])
    expected = read_jsonl(run / "evaluation.jsonl")[-1]["eval/harder/reward/varied/mean"]
    assert f"harder/reward/varied/mean {expected:.3f}" in capsys.readouterr().out.partition("Step 1: ")[2]
