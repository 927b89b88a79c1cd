"""Held-out sets, their figures, the models that a run writes, and flags from a file."""

import importlib
import json
import math
import re
import statistics
import sys
from itertools import combinations

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ONLINE, SCRIPTS, assert_same_run, command, function

import grpo
from benchmark.lab import naive
from benchmark.lab.runs import metrics, tensors, train, weights
from benchmark.lib.files import read_jsonl, write_jsonl
from common import Meter, launch
from common.data.held_out import load_splits
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.rewards.scoring import Reward, _add_up
from common.run.arguments import parse
from common.run.evaluation import over_prompts


@pytest.fixture
def sets(data, tmp_path):
    rows = read_jsonl(data["text"])
    return [write_jsonl(tmp_path / "easy.jsonl", rows[:2]), write_jsonl(tmp_path / "hard.jsonl", rows[1:])]


@pytest.mark.parametrize("script", ONLINE)
def test_the_figures_follow_from_the_saved_completions(light, sets, model, script):
    options = {"eval_dataset": sets, "eval_prompts": 3, "eval_samples": 6, "eval_max_new_tokens": 3, "steps": 1}
    rewards = {"reward": [function("odd"), function("varied")], "reward_weights": [2.0, 0.0]}
    run = train(script, **light(script, **options, **rewards, eval_temperature=9.0, reference=model("qwen3")))
    row, saved = metrics(run)[0], [group for group in read_jsonl(run / "eval_rollouts.jsonl") if group["step"] == 0]
    assert [group["dataset"] for group in saved] == ["easy"] * 2 + ["hard"] * 3
    assert row["eval/length/max"] == 3 < metrics(run)[1]["length/max"]
    for prefix, groups in {"eval/": saved, "eval/easy/": saved[:2], "eval/hard/": saved[2:]}.items():
        means = [statistics.mean(group["rewards"]) for group in groups]
        assert row[f"{prefix}reward/mean"] == pytest.approx(statistics.mean(means))
        assert row[f"{prefix}reward/stderr"] == pytest.approx(statistics.stdev(means) / len(means) ** 0.5)
        for k in (1, 2, 4, 6):
            draws = [any(draw) for group in groups for draw in combinations(group["rewards"], k)]
            assert row[f"{prefix}pass@{k}"] == pytest.approx(statistics.mean(draws))
    tokens = [sum(len(ids) for group in part for ids in group["completion_ids"]) for part in (saved[:2], saved[2:])]
    each = [row["eval/easy/kl"], row["eval/hard/kl"]]
    assert row["eval/kl"] == pytest.approx(statistics.fmean(each, tokens), abs=1e-5) and each[0] != each[1]


def test_repeats_in_a_held_out_file_are_samples_of_one_prompt(light, data, tmp_path, capsys):
    rows = [row | {"id": (copy, i)} for copy in range(4) for i, row in enumerate(read_jsonl(data["text"])[:3])]
    options = {"eval_dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "reward": [function("odd"), "overlong"]}
    run = train("grpo", **light("grpo", **options, reward_weights=[1.0, 0.0], steps=0, kl_coef=0.0, temperature=9.0))
    assert re.search(r"3 prompts in 12 rows.*pass@k .* from odd\.", capsys.readouterr().out)
    rewards = [group["rewards"][0] for group in read_jsonl(run / "eval_rollouts.jsonl")]
    row, each = metrics(run)[0], [rewards[i::3] for i in range(3)]
    assert row["eval/reward/stderr"] == pytest.approx(statistics.stdev(map(statistics.mean, each)) / 3**0.5)
    assert row["eval/pass@4"] == pytest.approx(statistics.mean(map(any, each))) != row["eval/pass@1"]


@pytest.mark.parametrize("others", [{"gold": "2"}, {"columns": {"seed": 2}}, {"images": ["b.png"]}], ids=str)
def test_the_same_words_may_pose_another_problem(others):
    prompts = [Prompt([9]), Prompt([9], **others)]
    episodes = [Episode(prompt, (i, 0), reward=i, scores={"mine": i}) for i, prompt in enumerate(prompts)]
    assert over_prompts(episodes) == pytest.approx({"reward/stderr": 0.5, "pass@1": 0.5})


def test_a_temperature_of_zero_is_greedy(light, sets):
    def first(**options):
        return metrics(train("grpo", **light("grpo", steps=0, kl_coef=0.0, eval_dataset=sets, **options)))[0]

    assert first(eval_temperature=0.0) == first(eval_greedy=True) != first(eval_temperature=5.0) != first()


def test_gpo_ranks_each_set(light, sets):
    both, hard = (metrics(train("gpo", **light("gpo", steps=0, eval_dataset=x)))[0] for x in (sets, sets[1:]))
    for name in ("loss", "ranking_accuracy", "reward/mean"):
        assert both[f"eval/hard/{name}"] == pytest.approx(hard[f"eval/{name}"])


@pytest.mark.parametrize("script", ["grpo", "gpo"])
def test_repeated_prompts_do_not_leak_across_a_holdout(small, data, tmp_path, monkeypatch, script):
    rows = read_jsonl(data["text"])
    again = [row | {"prompt": [{"role": "user", "content": row["prompt"] + " "}]} for row in rows]
    flags = small(script, dataset=write_jsonl(tmp_path / "rows.jsonl", rows + again), holdout=2, prompts_per_step=6)
    seen = {True: set(), False: set()}

    def describe(meter, episodes, held_out=False):
        seen[held_out] |= {episode.prompt.columns.get("answer", len(episode.prompt.ids) // 2) for episode in episodes}
        original(meter, episodes, held_out)

    original = grpo.Meter.describe
    monkeypatch.setattr(grpo.Meter, "describe", describe)
    assert [row.get("epoch") for row in metrics(train(script, **flags))] == [None, 1, 2]
    assert len(seen[True]) == 2 and not seen[True] & seen[False]
    with pytest.raises(UserError, match="5 distinct prompts"):
        train(script, **small(script, dataset=flags["dataset"], holdout=5))


def test_a_holdout_is_not_drawn_again_when_other_rows_come_or_go():
    def held_out(numbers):
        prompts = [Prompt([], str(number)) for number in numbers]
        parts = load_splits(lambda *_: prompts, dataset=["a"], eval_dataset=[], eval_prompts=None, holdout=20)
        return [int(prompt.content) for prompt in parts[1]]

    chosen = held_out(range(200))
    assert held_out(number for number in range(200) if number in chosen or number % 3) == chosen


def test_held_out_prompts_that_are_trained_on_are_counted(small, sets, capsys):
    flags = small("grpo", dataset=sets[0], eval_dataset=sets[1], steps=1)
    card = train("grpo", **flags) / "model/README.md"
    assert "1 of the 4 held-out prompts are in the training data" in capsys.readouterr().out
    train("grpo", **flags, resume=True)
    assert "eval/reward/mean" in card.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_greedy": True, "eval_temperature": 1.0}, "needs --no-eval-greedy"),
        ({"eval_greedy": True, "eval_samples": 4}, "all be the same"),
        ({"eval_samples": 4}, "nothing to evaluate on"),
    ],
)
def test_evaluation_flags_that_would_do_nothing(light, options, message):
    with pytest.raises(UserError, match=message):
        train("grpo", **light("grpo", **options))


def test_an_evaluations_config_does_not_train_on_its_test_set(tmp_path):
    run = {"id": "0", "script": "grpo", "steps": 0, "dataset": ["test.csv"], "eval_dataset": ["test.csv"]}
    (tmp_path / "config.json").write_text(json.dumps(run | {"lora_rank": 2}))
    args = parse(grpo.Args, [f"--config={tmp_path}", "--steps=2", "--lora-rank=0"])
    assert args.eval_dataset == ("test.csv",) != args.dataset and not args.lora_targets


def test_scoring_a_file_takes_nothing_from_the_default_task():
    args = grpo.Args(eval_dataset=("gsm8k.jsonl",), steps=0)
    assert (args.max_new_tokens, args.reward) == (256, ("answer",))


@pytest.mark.parametrize("script", SCRIPTS)
def test_models_along_the_way_and_adams_betas(small, script):
    run = train(script, **small(script, steps=3, export_every=2, export_dtype="bfloat16", adam_betas=(0.0, 0.0)))
    (folder,) = (run / "models").iterdir()
    exported, trained = transformers.AutoModelForCausalLM.from_pretrained(folder), weights(run, 2)
    assert folder.name == "step-000002" and exported.lm_head.weight is exported.model.embed_tokens.weight
    for name, weight in exported.named_parameters(prefix="model"):
        assert weight.dtype == torch.bfloat16 and torch.equal(weight, trained[name].bfloat16())
    state, key = tensors(run, 3), "optimizer/model.model.norm.weight/exp_avg"
    torch.testing.assert_close(state[key].square(), state[f"{key}_sq"])  # both are the last gradient's alone


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}], ids=str)
def test_an_adapter_is_merged_at_once_or_afterwards(small, model, options):
    adapter = train("grpo", **small("grpo", lora_rank=2, **options)) / "model"
    expected = peft.PeftModel.from_pretrained(naive.load(model()), adapter).merge_and_unload().state_dict()
    at_once = train("grpo", **small("grpo", lora_rank=2, merge_lora=True, **options))
    afterwards = train("grpo", **small("grpo", model=str(adapter), steps=0, merge_lora=True))
    for run in at_once, afterwards:
        assert not (run / "model/adapter_config.json").exists() and load_file(run / "model/model.safetensors")
        torch.testing.assert_close(naive.load(run / "model").state_dict(), expected)
    with pytest.raises(UserError, match="--merge-lora needs"):
        train("grpo", **small("grpo", merge_lora=True))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_weight_is_merged_into_its_own_side_alone(small, model, target):
    adapter = train("grpo", **small("grpo", lora_rank=2, lora_targets=(target,), learning_rate=0.02)) / "model"
    merged = train("grpo", **small("grpo", model=str(adapter), steps=0, merge_lora=True)) / "model"
    models = peft.PeftModel.from_pretrained(naive.load(model()), adapter), naive.load(merged)
    torch.testing.assert_close(*(x(input_ids=torch.tensor([[0, 9, 10, 11]])).logits for x in models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_runs_config_makes_it_again(small, tmp_path, monkeypatch, script):
    module = importlib.import_module(script)
    run = train(script, **small(script, fast_path=False, resume=True, system_prompt="--a b"))
    monkeypatch.setattr(sys, "argv", command(script, config=run / "config.json", output_dir=tmp_path))
    launch(module.main, module.Args)
    assert_same_run(tmp_path, run, 2)
    assert not json.loads((tmp_path / "config.json").read_text())["resume"]


def test_a_file_of_flags_gives_way_to_the_command_line(tmp_path):
    path = tmp_path / "flags.toml"
    path.write_text('learning-rate = 0.5\nseed = 3\nfast_path = false\nstop = ["a"]\nchat_template_kwargs = {x = true}')
    args = parse(grpo.Args, [f"--config={path}", "--seed", "4", "--fast-path"])
    assert (args.learning_rate, args.seed, args.fast_path, args.stop) == (0.5, 4, True, ("a",))
    assert json.loads(args.chat_template_kwargs) == {"x": True}
    refused = {"gamma = 1": "--gamma, which this script", "=": "Cannot read .*flags.toml"}
    refused |= {"steps = 1.5": "--steps cannot be 1.5", 'parallel = "both"': "--parallel cannot be 'both'"}
    for text, message in refused.items():
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            parse(grpo.Args, ["--config", str(path)])


def test_a_files_text_stays_as_it_is_and_other_defaults_follow_the_command_line(tmp_path):
    path = tmp_path / "flags.toml"
    path.write_text('system_prompt = "None"\nstop = ["--end"]\neval_dataset = "test.csv"')
    args = parse(grpo.Args, ["--config", str(path), "--dataset", "mine.csv"])
    assert (args.system_prompt, args.stop, args.eval_dataset) == ("None", ("--end",), ("test.csv",))
    assert (args.reward, args.max_new_tokens) == (("answer",), 256)


def test_every_held_out_row_is_scored_or_the_run_is_refused(light, tmp_path):
    rows = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "1" * size} for size in (1, 60, 70)])
    options = {"eval_dataset": rows, "max_prompt_tokens": 60, "steps": 0}
    assert len(read_jsonl(train("grpo", **light("grpo", **options)) / "eval_rollouts.jsonl")) == 3
    with pytest.raises(UserError, match="test.jsonl, line 3: no room for 30 new tokens.*must cover every row"):
        train("grpo", **light("grpo", "gpt2", max_new_tokens=30, **options))


def test_eval_prompts_is_a_fixed_sample_and_not_the_first_rows():
    prompts = [Prompt([], str(number)) for number in range(1000)]
    first, again = (load_splits(lambda *_: prompts, ["a"], ["b"], 200, 0, False)[1] for _ in range(2))
    assert first == again and statistics.mean(int(prompt.content) for prompt in first) == pytest.approx(500, abs=50)


def test_what_a_reward_logs_is_about_its_own_set(light, sets):
    (row,) = metrics(train("grpo", **light("grpo", eval_dataset=sets, reward=function("logs_answers"), steps=0)))
    assert [row[f"eval/{name}reward/answer/mean"] for name in ("easy/", "hard/")] == [0.5, 2.5]


def test_gpo_reports_the_best_completions_log_probability(light, data):
    flags = light("gpo", steps=0, eval_dataset=data["text"])
    model, groups = naive.load(flags["model"]), naive.stored_groups(flags)
    best = [naive.forward(model, g, g["rewards"].index(max(g["rewards"])), flags)[0].sum().item() for g in groups]
    assert metrics(train("gpo", **flags))[0]["eval/best_log_probability"] == pytest.approx(
        statistics.mean(best), rel=1e-4
    )


@pytest.mark.parametrize("flag", ["--prompt", "--system-prompt", "--stop"])
def test_a_typed_escape_is_refused_and_latex_is_not(flag):
    for text in (r"{question}\nAnswer:", r"\n", r"a\nanswer", r"\t"):
        with pytest.raises(UserError, match=re.escape(r"$'\n'")):
            parse(grpo.Args, [flag, text])
    parse(grpo.Args, [flag, r"\boxed{} \neq \nu \times \right) " + "\n"])


def described(*sets):
    """Each set is rows of samples. A sample is the scores of the rewards `a` and `b`."""
    episodes = []
    for name, rows in enumerate(sets):
        for row in rows:
            prompt = Prompt([len(episodes)], held_out=str(name))
            episodes += [Episode(prompt, (*prompt.ids, i), ids=[9], chosen=[True]) for i in range(len(row))]
    results = zip(*(sample for rows in sets for row in rows for sample in row), strict=True)
    for episode in episodes:
        episode.token_rewards, episode.rewarded_by = [0.0], ("a", "b")
    _add_up([Reward(name, lambda: None, 1.0) for name in "ab"], [*results], episodes)
    meter = Meter()
    meter.describe(episodes, held_out=True)
    return meter.values


BOTH, ONLY_A, ONLY_B = (1, -5), (1, None), (None, -5)


@pytest.mark.parametrize(
    ("sets", "total"),
    [
        ([[[BOTH], [ONLY_A]]], math.nan),
        ([[[ONLY_A], [ONLY_A]]], math.nan),
        ([[[ONLY_A, ONLY_A], [ONLY_A, ONLY_A]]], math.nan),
        ([[[BOTH, ONLY_A], [ONLY_A, ONLY_A]]], math.nan),
        ([[[BOTH, ONLY_A], [BOTH, BOTH]]], -4),
        ([[[ONLY_A, ONLY_A], [ONLY_B, ONLY_B]]], -2),
        ([[[ONLY_A]], [[ONLY_B]]], -2),
    ],
)
def test_an_evaluation_has_no_total_if_none_may_be_a_failure(sets, total):
    assert described(*sets)["eval/reward/mean"] == pytest.approx(total, nan_ok=True)


def test_a_failed_judge_leaves_each_functions_mean_and_share(light, data, capsys):
    rewards = [function("constant"), function("unreliable")]
    run = train("grpo", **light("grpo", reward=rewards, eval_dataset=data["text"], steps=0))
    (row,), totals = metrics(run), [group["rewards"][0] for group in read_jsonl(run / "eval_rollouts.jsonl")]
    assert row["eval/reward/mean"] is None and row["eval/reward/unreliable/mean"] == -5
    assert set(totals) == {None, -4.65} and row["eval/reward/unreliable/scored"] == totals.count(-4.65) / 5
    assert row["eval/rows"] == totals.count(-4.65)
    assert "may be a failure or mean another task" in capsys.readouterr().out


def test_the_metrics_and_the_card_count_the_rows_that_were_scored(light, data, monkeypatch):
    rollout = grpo.rollout
    monkeypatch.setattr(grpo, "rollout", lambda a, b, rows, *rest, **named: rollout(a, b, rows[:2], *rest, **named))
    run = train("grpo", **light("grpo", eval_dataset=data["text"], eval_samples=3, steps=1))
    assert metrics(run)[-1]["eval/rows"] == 2 and "covers 2 of the 5" in (run / "model/README.md").read_text()


def test_several_samples_show_how_many_prompts_rl_can_learn_from():
    right, wrong, half = (1, 0), (0, 0), (0.5, 0)
    found = described([[right, right], [right, wrong], [wrong, wrong], [wrong, half], [wrong, wrong]])
    names = ("always_solved", "mixed", "never_solved", "varying_groups")
    assert [found[f"eval/{name}"] for name in names] == [0.2, 0.2, 0.6, 0.4]
    assert "eval/mixed" not in described([[right], [wrong]])


def test_saved_rollouts_lead_back_to_their_rows(light, tmp_path):
    rows = [{"question": f"{i}?" * (i != 1), "answer": f"so #### {i}"} for i in range(6)]  # one is dropped
    files = {"a": rows, "b": rows[::-1]}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in files.items()]
    run = train("grpo", **light("grpo", dataset=paths, holdout=1, steps=1, prompts_per_step=8))
    groups = read_jsonl(run / "rollouts.jsonl") + read_jsonl(run / "eval_rollouts.jsonl")
    for group in groups:
        row = files[group["source"]][group["row"] - 1]
        assert (group["prompt"], f"so #### {group['gold']}") == (row["question"], row["answer"])
    assert len({(x["prompt"], x["prompt_id"]) for x in groups}) == len({x["prompt_id"] for x in groups}) == 5
