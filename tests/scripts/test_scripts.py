"""What the four scripts have in common: their source, their flags, their files, and that they learn."""

import dataclasses
import importlib
import json
import math
import re
import sys

import peft
import pytest
import torch
import transformers
from support import DIGITS, ONLINE, ROOT, SCRIPTS, assert_same_gradient, function
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.distributed.run import get_args_parser

import gpo
import grpo
import ppo
import rloo
from benchmark.lab import naive
from benchmark.lab.runs import gradient, metrics, rollouts, tensors, train, weights
from benchmark.lib import tiny, tiny_configs
from benchmark.lib.files import read_jsonl, write_jsonl
from common.errors import UserError
from common.run import cli
from common.run.lifecycle import Run


@pytest.mark.parametrize("script", SCRIPTS)
def test_torchrun_passes_every_flag_on(script):
    for field in dataclasses.fields(importlib.import_module(script).Args):
        for prefix in ("--", "--no-")[: 1 + (field.type is bool)]:
            flag = prefix + field.name.replace("_", "-")
            assert get_args_parser().parse_args([f"{script}.py", flag, "1"]).training_script_args == [flag, "1"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_tiny_model_learns(small, tmp_path, script):
    def rows(numbers):
        return [{"prompt": f"say {i}", "completions": [f"{i}{i}", "abcd", "no"], "rewards": [1, 0, 0]} for i in numbers]

    files = {
        "dataset": write_jsonl(tmp_path / "a.jsonl", rows(range(30))),
        "eval_dataset": write_jsonl(tmp_path / "b.jsonl", rows(range(30, 70))),
    }
    options = (
        {"loss_type": "log_probability"}
        if script == "gpo"
        else {"reward": DIGITS, "group_size": 6, "max_new_tokens": 4}
    )
    first, *_, last = metrics(
        train(script, **small(script, steps=25, save_every=0, kl_coef=0.01 * (script != "gpo"), **files, **options))
    )
    assert first["eval/reward/mean"] < 0.5 and last["eval/reward/mean"] > 0.8
    if script == "gpo":
        assert last["eval/ranking_accuracy"] > 0.9 and last["eval/loss"] < first["eval/loss"]
    if script == "ppo":
        assert last["value/mean"] > last["return/mean"] / 2 > 0.3  # the values started at 0


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_run_folder(light, data, script):
    folder = train(script, **light(script, steps=3, eval_dataset=data["text"], eval_every=2, profile=True))
    rows = read_jsonl(folder / "metrics.jsonl")
    assert [(row["step"], "eval/reward/mean" in row) for row in rows] == [(0, True), (1, False), (2, True), (3, True)]
    expected = {
        "loss",
        "grad_norm",
        "completion_tokens",
        "kl",
        "learning_rate",
        "memory/peak_gib",
        "constant_groups",
        "truncated",
    }
    expected |= {f"{name}/{kind}" for name in ("reward", "advantage", "length") for kind in ("mean", "min", "max")}
    expected |= {"time/step", "time/prepare", "time/update"}
    expected |= {"time/sample", "time/reward", "reward/varied/mean"} if script != "gpo" else set()
    assert expected <= rows[1].keys()
    phases = sum(seconds for name, seconds in rows[2].items() if name.startswith("time/") and name != "time/eval")
    assert rows[2]["time/step"] >= phases / 2 > 0  # the step holds its phases, each counted once
    glossary = (ROOT / "docs/metrics.md").read_text()
    for name in {name for row in rows for name in row}:
        name = re.sub(r"@\d+", "@K", name).replace("varied/scored", "NAME/scored")
        assert f"`{re.sub(r'^eval/|/(varied/)?(mean|min|max)$', '', name)}" in glossary or f"`{name}`" in glossary, name
    config = json.loads((folder / "config.json").read_text())
    assert (config["steps"], config["world_size"], config["versions"]["torch"]) == (3, 1, torch.__version__)
    events = EventAccumulator(str(folder)).Reload()
    logged = [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors("grad_norm")]
    assert logged == [(row["step"], pytest.approx(row["grad_norm"])) for row in rows[1:]]
    assert b"prompt: add" in events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0]
    assert json.loads((folder / "trace-rank0.json").read_text())["traceEvents"]
    assert f"{script}.py" in (folder / "model/README.md").read_text()
    assert transformers.AutoTokenizer.from_pretrained(folder / "model").chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_entropy_is_exact_and_covers_groups_of_equal_rewards(small, script):
    online = {"reward": function("sometimes_constant"), "kl_coef": 0.0}  # gpo.py keeps such groups only for a KL term
    flags = small(script, steps=1, **({} if script == "gpo" else online))
    folder, model, entropies = train(script, **flags), naive.load(flags["model"]), []
    assert 0 < metrics(folder)[0]["constant_groups"] < 1
    for group in naive.stored_groups(flags) if script == "gpo" else rollouts(folder):
        for i in range(len(group["rewards"])):
            logits = model.lm_head(naive.forward(model, group, i, flags)[1]) / flags.get("temperature", 1)
            entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    assert metrics(folder)[0]["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)


@pytest.mark.parametrize("script", ONLINE)
def test_the_ratio_is_one_until_the_policy_moves(light, script):
    """With two epochs, the old log-probabilities come from a pass of their own."""
    options = {"steps": 1, "epochs": 2, "warmup_steps": 0}
    still, moved = (metrics(train(script, **light(script, **options, learning_rate=x)))[0] for x in (0.0, 3e-3))
    assert (still["ratio"], still["clip_fraction"]) == (pytest.approx(1, abs=1e-4), 0)
    assert abs(moved["ratio"] - 1) > 1e-3 and moved["clip_fraction"] > 0


def test_zero_steps_only_evaluates(light, data):
    folder = train("grpo", **light("grpo", steps=0, eval_dataset=data["text"]))
    assert [row["step"] for row in metrics(folder)] == [0]
    assert not (folder / "model").exists()


def test_evaluation_measures_the_kl_to_the_reference(light, data, model):
    def first(script, **more):
        return metrics(train(script, **light(script, steps=0, eval_dataset=data["text"], **more)))[0]

    other = model("qwen3", 1)
    distance = first("grpo", teacher=other, kl_coef=0.0)["eval/teacher_kl"]
    assert distance > 0.1
    assert [first(script, reference=other)["eval/kl"] for script in ONLINE] == pytest.approx([distance] * 3)
    assert first("rloo")["eval/kl"] == pytest.approx(0, abs=1e-6)


def test_greedy_evaluation_ignores_the_seed(light, data):
    def score(seed, greedy):
        return metrics(
            train("rloo", **light("rloo", steps=0, eval_dataset=data["text"], seed=seed, eval_greedy=greedy))
        )

    assert score(0, True) == score(1, True)
    assert score(0, False) != score(1, False)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_schedules(small, schedule, rates):
    folder = train("grpo", **small("grpo", steps=5, warmup_steps=2, lr_schedule=schedule, learning_rate=1e-3))
    assert [row["learning_rate"] * 1e3 for row in metrics(folder)] == pytest.approx([0.5, 1, *rates])
    before = naive.load(small("grpo")["model"]).model.norm.weight
    # Adam's first step moves every weight by the rate.
    assert (weights(folder, 1)["model.model.norm.weight"] - before).abs().median().item() == pytest.approx(
        5e-4, rel=0.01
    )


def test_clipping_bounds_the_gradient_and_the_logged_norm_is_from_before(small):
    folder = train("grpo", **small("grpo", steps=1, max_grad_norm=0.01))
    assert torch.cat([g.flatten() for g in gradient(folder, 1).values()]).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert metrics(folder)[0]["grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("script", "options"), [*((s, {}) for s in ONLINE), ("grpo", {"loss_type": "gspo", "clip_high": 0.01})]
)
def test_a_reused_rollout_takes_several_steps_and_is_clipped(small, script, options):
    folder = train(script, **small(script, steps=1, epochs=3, minibatches=2, **options))
    assert {value.item() for key, value in tensors(folder, 1).items() if key.endswith("/step")} == {6}
    assert 0 < metrics(folder)[0]["clip_fraction"] < 1
    assert metrics(folder)[0]["sampler_gap"] < 1e-4


def test_minibatches_cover_each_epoch_in_a_new_order():
    parts = list(grpo.minibatches(grpo.Args(prompts_per_step=6, group_size=2, epochs=2, minibatches=3), step=1))
    assert sorted(sum(parts[:3], [])) == sorted(sum(parts[3:], [])) == list(range(12))
    assert parts[:3] != parts[3:]


@pytest.mark.parametrize("script", ONLINE)
def test_the_truncation_penalty_is_a_signal_of_its_own(light, script):
    options = {"steps": 1, "reward": function("constant"), "kl_coef": 0.0, "truncation_penalty": 1.0}
    folder = train(script, **light(script, **options))
    assert metrics(folder)[0]["grad_norm"] > 0.01
    assert {reward for row in rollouts(folder) for reward in row["rewards"]} == {0.35}


@pytest.mark.parametrize("value", [0.1, 0.2, 0.35])
def test_equal_rewards_give_advantages_of_exactly_zero(value):
    for size in (3, 6, 7):
        rewards = torch.full((2, size), value, dtype=torch.float64)
        results = [grpo.group_advantages(rewards, scale) for scale in ("group", "batch", "none")]
        results += [
            rloo.leave_one_out(rewards),
            rloo.leave_one_out(rewards, True),
            rloo.standardize(rewards),
            gpo.group_advantages(rewards[0]),
        ]
        assert not any(result.any() for result in results)


def test_unscored_completions_stay_out_of_the_baseline():
    rewards = torch.tensor([[-1, -1, math.nan, -0.5], [math.nan] * 4, [math.nan, 3, math.nan, math.nan]])
    torch.testing.assert_close(
        grpo.group_advantages(rewards, "none"), torch.tensor([[-1 / 6, -1 / 6, 0, 1 / 3], [0] * 4, [0] * 4])
    )
    torch.testing.assert_close(rloo.leave_one_out(rewards), torch.tensor([[-0.25, -0.25, 0, 0.5], [0] * 4, [0] * 4]))


def test_rloo_clips_and_normalises_each_alone():
    scores = torch.tensor([[-4.0, 0.0, 4.0]])
    assert rloo.shape_scores(scores, rloo.Args(reward_clip=2.0)).tolist() == [[-2, 0, 2]]
    assert rloo.shape_scores(scores, rloo.Args(normalize_rewards=True)).tolist() == [[-1, 0, 1]]


def test_ppo_leaves_equal_scores_unscaled():
    scale = ppo.ScoreScale()
    scale.update(torch.full((3,), 0.1, dtype=torch.float64))
    assert scale.divisor("running") == scale.divisor("first_batch") == 1


def test_a_far_reference_gives_a_finite_loss_and_gradient():
    logp, one, far = torch.tensor([-101.0], requires_grad=True), torch.ones(1), torch.tensor([-1.0])
    losses = [
        grpo.grpo_loss(logp, grpo.Args(kl_coef=0.1), -one, one, one.long(), logp.detach() - 100, far)[0],
        rloo.rloo_loss(logp, rloo.Args(), -one, one, one.long(), logp.detach() - 100)[0],
        gpo.gpo_loss(logp, gpo.Args(kl_coef=0.1), one, one, far)[0],
    ]
    assert all(loss.isfinite() and torch.autograd.grad(loss, logp)[0].isfinite() for loss in losses)


def test_a_gradient_that_is_not_finite_is_not_applied(small, monkeypatch, capsys):
    monkeypatch.setattr(grpo, "loss_weights", lambda lengths, args: lengths * math.inf)
    flags = small("grpo", steps=1)
    folder = train("grpo", **flags)
    torch.testing.assert_close(
        naive.load(folder / "model").state_dict(), naive.load(flags["model"]).state_dict(), rtol=0, atol=0
    )
    assert metrics(folder)[0]["skipped_updates"] == 1
    assert "not finite" in capsys.readouterr().out


@pytest.mark.parametrize(("reward", "warned"), [("constant", True), ("sometimes_constant", False)])
def test_the_console_warns_only_without_a_signal(light, capsys, reward, warned):
    train("grpo", **light("grpo", reward=function(reward), dynamic_sampling_rounds=int(warned)))
    printed = capsys.readouterr()
    assert ("no learning signal" in printed.out) == warned
    assert re.search(r"reward=.* length=.* grad=.* constant=.* tokens/s=", printed.err)


def test_a_bfloat16_checkpoint_still_moves_at_a_small_rate(small, tmp_path):
    start = tiny.build("llama", tmp_path, dtype=torch.bfloat16)
    folder = train(
        "grpo", **small("grpo", model=start, steps=10, save_every=0, learning_rate=1e-6, precision="bfloat16")
    )
    before, after = (naive.load(path).model.embed_tokens.weight for path in (start, folder / "model"))
    assert after.dtype == torch.float32
    assert (after != before).float().mean() > 0.9


def adapter_logits(base, adapter):
    model = naive.load(base)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model)(
        input_ids=torch.arange(9, 20)[None]
    ).logits


@pytest.mark.parametrize("rank", [2, 0])
def test_starting_from_an_adapter(small, model, rank):
    first = train("grpo", **small("grpo", lora_rank=2, learning_rate=0.03)) / "model"
    assert (adapter_logits(model(), first) - adapter_logits(model(), None)).abs().max() > 0.1
    second = train("grpo", **small("grpo", model=str(first), lora_rank=rank, learning_rate=0.0))
    assert metrics(second)[0]["kl"] < 1e-8 < metrics(second)[0]["grad_norm"]
    exported = adapter_logits(model(), second / "model") if rank else adapter_logits(second / "model", None)
    torch.testing.assert_close(exported, adapter_logits(model(), first), atol=1e-4, rtol=1e-4)


def test_an_adapter_on_the_output_layer_is_not_bypassed(small, model, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(naive.load(model("qwen3")), config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    flags = small("grpo", model=str(tmp_path), lora_rank=2, steps=1)
    groups = rollouts(train("grpo", **flags))
    for group in groups:
        logps = [naive.forward(adapted.get_base_model(), group, i, flags)[0] for i in range(3)]
        group["samples"] = [{"logp": logp, "ref": logp.detach()} for logp in logps]
    naive.grpo(groups, flags).backward()
    expected = {f"model.{name}": w.grad for name, w in adapted.get_base_model().named_parameters() if w.requires_grad}
    assert_same_gradient(gradient(flags["output_dir"], 1), expected)


@pytest.mark.parametrize("script", SCRIPTS)
def test_qlora_trains_an_adapter_over_four_bit_weights(small, monkeypatch, script):
    seen = []
    real = Run.finish
    monkeypatch.setattr(Run, "finish", lambda run: (seen.extend(run._saver.training.policy.parameters()), real(run)))
    flags = small(script, lora_rank=2, load_in_4bit=True, steps=3)
    rows = metrics(train(script, **flags))
    assert sum(weight.dtype == torch.uint8 for weight in seen) == 14
    assert abs(rows[0]["kl"]) < 1e-6 < abs(rows[2]["kl"])
    assert all(row.get("sampler_gap", 0) < 1e-3 for row in rows)
    assert not torch.equal(
        adapter_logits(flags["model"], flags["output_dir"] + "/model"), adapter_logits(flags["model"], None)
    )


def test_track_mirrors_the_metrics_offline(light, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    folder = train("grpo", **light("grpo", track=True))
    wandb.teardown()
    (record,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(row["grad_norm"]).encode() in record.read_bytes() for row in metrics(folder))


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("grpo", {"group_size": 1}, "--group-size"),
        ("rloo", {"group_size": 1}, "--group-size"),
        ("grpo", {"temperature": 0.0}, "--temperature must be greater"),
        ("grpo", {"top_p": 1.5}, "--top-p must be at most 1"),
        ("gpo", {"learning_rate": math.nan}, "--learning-rate"),
        ("gpo", {"steps": -1}, "--steps"),
        ("ppo", {"minibatches": 99}, "--minibatches"),
        ("grpo", {"prompts_per_step": 10**8}, "at most 1,048,576"),
        ("gpo", {"prompts_per_step": 10**8}, "at most 1,048,576"),
        ("ppo", {"cpu_offload": True}, "--parallel fsdp"),
        ("ppo", {"kl_target": 1.0, "kl_coef": 0.0}, "--kl-target"),
        ("ppo", {"train_layers": 1, "lora_rank": 2}, "--train-layers"),
        ("ppo", {"train_layers": 3}, "at most 2"),
        ("grpo", {"load_in_4bit": True}, "needs --lora-rank"),
        ("grpo", {"load_in_4bit": True, "lora_rank": 2, "parallel": "fsdp"}, "does not work with --parallel fsdp"),
        ("grpo", {"name": "t5", "turns": True}, "--env does not work with an encoder-decoder"),
        ("gpo", {"name": "t5", "turns": True}, "several turns do not work with an encoder-decoder"),
        ("grpo", {"reward": "none"}, "--teacher"),
        ("grpo", {"reward": "best"}, "--reward best is unknown"),
        ("grpo", {"reward": function("absent")}, "no function 'absent'"),
        ("grpo", {"reward": "countdown"}, "nums, target"),
        ("grpo", {"reward_weights": [1.0, 2.0]}, "2 values for 1"),
        ("rloo", {"dataset": "absent.jsonl"}, "absent.jsonl does not exist"),
        ("rloo", {"model": "./absent"}, "does not exist"),
        ("rloo", {"max_prompt_tokens": 3}, "no usable rows"),
    ],
)
def test_bad_flags_are_named_and_leave_nothing_behind(small, script, options, message):
    flags = small(script, **options)
    with pytest.raises(UserError, match=message):
        train(script, **flags)
    assert not (ROOT / flags["output_dir"]).exists()


@pytest.mark.parametrize(
    ("module", "extra", "options"),
    [
        ("peft", "peft", {"lora_rank": 2}),
        ("datasets", "datasets", {"dataset": "owner/name"}),
        ("math_verify", "math-verify", {"reward": "math_verify"}),
        ("wandb", "wandb", {"track": True}),
        ("bitsandbytes", "bitsandbytes", {"lora_rank": 2, "load_in_4bit": True}),
        ("PIL", "pillow", {"name": "idefics3"}),
    ],
)
def test_a_missing_extra_is_named(small, monkeypatch, module, extra, options):
    flags = small("grpo", **options)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"the `{extra}` extra"):
        train("grpo", **flags)


def test_a_teacher_with_another_tokenizer_is_refused(small, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["new"])
    with pytest.raises(UserError, match="same tokenizer"):
        train("grpo", **small("grpo", teacher=tiny.build("llama", tmp_path, tokenizer=tokenizer)))


def test_a_model_that_is_not_causal_is_refused(small, monkeypatch, tmp_path):
    monkeypatch.setitem(
        tiny.CONFIGS,
        "bert",
        lambda: transformers.BertConfig(**tiny_configs.SHAPE, num_attention_heads=4, intermediate_size=8),
    )
    with pytest.raises(UserError, match="not a causal"):
        train("grpo", **small("grpo", model=tiny.build("bert", tmp_path)))


def test_running_out_of_memory_names_the_flags_that_help(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py"])
    with pytest.raises(SystemExit) as exit:
        cli.launch(lambda args: torch.empty(2**58, dtype=torch.uint8), grpo.Args)
    assert exit.value.code == 1
    printed = capsys.readouterr().err
    assert "--micro-batch-tokens" in printed and "Traceback" not in printed


def test_text_stays_text_in_the_terminal_tensorboard_and_the_card(light, tmp_path, capsys):
    text = "\x1b]0;title\x07\n```\n<img src=x> ![a](b)\r---"
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text, "answer": text}])
    folder = train("grpo", **light("grpo", dataset=file, eval_dataset=file, stop=text))
    printed = capsys.readouterr().out
    assert "\\x1b]0;title" in printed and not set(printed) & set("\x1b\x07\r")
    samples = (
        EventAccumulator(str(folder)).Reload().Tensors("samples/text_summary")[0].tensor_proto.string_val[0].decode()
    )
    for page in (samples, (folder / "model/README.md").read_text()):
        lines = [line for line in page.splitlines() if "<img" in line or "```" in line]
        assert lines and all(line.startswith("    ") for line in lines)
    assert rollouts(folder)[0]["prompt"] == text
