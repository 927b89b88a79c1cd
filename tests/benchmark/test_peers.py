"""TRL trains on our task under our flags, and reaches our weights from our completions."""

import math
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import processes
import pytest
import torch
import tyro
from processes import FORKS, as_main
from support import DIGITS, ROOT, assert_same_gradient

from benchmark import lockstep, trl_peer
from benchmark.lab import naive
from benchmark.lab.runs import gradient, metrics, train
from benchmark.lib import tiny
from benchmark.lib.arms import read_arms
from benchmark.lib.command import flags
from benchmark.lib.curves import read_curves
from benchmark.lib.files import write_jsonl
from common.errors import UserError


@pytest.fixture(scope="module")
def apart():
    """Call a function in another process, since TRL's trainers change global settings."""
    with ProcessPoolExecutor(1, FORKS) as process:
        yield lambda *call, **named: process.submit(*call, **named).result()


@pytest.mark.parametrize("case", [2, 4, 10, 11, 15])
def test_trl_reaches_the_same_weights(apart, case):
    result = apart(lockstep.compare, *lockstep.SAME[case])
    assert result["gap"] < lockstep.TOLERANCE and result["clipped"] > 0


@pytest.mark.parametrize("name", lockstep.RECIPES)
def test_a_recipe_reaches_trls_weights_only_if_trl_uses_that_method(apart, name):
    options, theirs = lockstep.RECIPES[name]
    assert apart(lockstep.compare, "grpo", options, name, **theirs)["gap"] < lockstep.TOLERANCE
    without = {key: value for key, value in theirs.items() if key == "reward_weights"}
    assert apart(lockstep.compare, "grpo", options, name, **without)["gap"] > 10 * lockstep.TOLERANCE


def test_a_small_known_difference_is_seen(apart):
    script, options, theirs = lockstep.DIFFERENT["Weight decay"]
    assert apart(lockstep.compare, script, options, **theirs)["gap"] > 10 * lockstep.TOLERANCE


def test_the_corrected_peer_trains_gpt2_as_we_do(apart):
    script, options, theirs = lockstep.DIFFERENT["Positions of padded prompts"]
    assert apart(lockstep.compare, script, options)["gap"] < lockstep.TOLERANCE
    assert apart(lockstep.compare, script, options, **theirs)["gap"] > 0.1


def settings_that_differ_from_trls_defaults(script, words):
    args = tyro.cli(trl_peer.flags_of(script), args=words)
    ours = trl_peer.group_trainer(script, args, trl_peer.Recorder(script, args)).args
    defaults = type(ours)(use_cpu=True).to_dict()
    defaults["epsilon_high"] = defaults["epsilon"]
    return {name for name, value in ours.to_dict().items() if value != defaults[name]}


@pytest.mark.parametrize("script", ["grpo", "rloo"])
def test_the_manual_gives_the_flags_that_equal_trls_defaults(apart, model, data, tmp_path, script):
    (line,) = re.findall(rf"^torchrun {script}\.py (.*)", (ROOT / "docs/migrating.md").read_text(), re.M)
    task = flags(model=model(), dataset=data["text"], reward=DIGITS, output_dir=tmp_path)
    in_the_table = {"disable_dropout", "bf16", "use_bias_correction_kl"}
    plumbing = {"output_dir", "max_steps", "logging_steps", "save_strategy", "seed", "shuffle_dataset"}
    plumbing |= {"model_init_kwargs", "pad_to_multiple_of", "gradient_checkpointing", "activation_checkpointing"}
    assert apart(settings_that_differ_from_trls_defaults, script, shlex.split(line) + task) <= in_the_table | plumbing


def test_a_flag_that_would_not_reach_trl_is_refused():
    with pytest.raises(UserError, match="no translation of --tis-cap, --load-in-4bit"):
        trl_peer.Recorder("grpo", trl_peer.flags_of("grpo")(load_in_4bit=True, tis_cap=2.0))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo", "ppo"])
def test_the_peer_learns_a_users_reward_and_its_exports_are_scored_like_ours(data, tmp_path, script):
    start = tiny.build("llama", tmp_path / "start", attention_dropout=0.0)
    (tmp_path / "start/generation_config.json").unlink()  # TRL's PPO takes one stop token
    task = dict(model=start, dataset=data["text"], reward=DIGITS, max_new_tokens=4, chat_template=False)
    options = dict(steps=10, export_every=10, kl_coef=0.0, learning_rate=3e-3, max_grad_norm=0.0)
    folder = tmp_path / "trl"
    peer = [f"{ROOT}/benchmark/trl_peer.py", "--script", script, *flags(**task, **options, output_dir=folder)]
    scoring = dict(eval_dataset=data["text"], eval_samples=16, reference=start)
    evaluate = [f"{ROOT}/benchmark/evaluate.py", *flags(**task, **scoring, output_dir=folder)]
    result = processes.fork(partial(as_main, peer), partial(as_main, evaluate))
    assert result.returncode == 0, result.stderr

    curves = read_curves(folder)
    (_, before), (step, after) = curves["eval/reward/mean"]
    assert step == 10 == len(curves["reward/mean"]) and after > before + 0.2
    tiny.make_tokenizer().save_pretrained(folder / "models/step-000010")
    again = task | scoring | dict(model=f"{folder}/models/step-000010", kl_coef=1.0, steps=0)
    ours = train("grpo", **again, output_dir=str(tmp_path / "ours"))
    (row,) = metrics(ours)
    assert after == row["eval/reward/mean"]
    assert curves["eval/reply_kl"][-1][1] == pytest.approx(row["eval/kl"] * row["eval/length/mean"], rel=1e-3)
    assert [arm.label.split()[0] for arm in read_arms([folder, ours])[0]] == [f"trl-{script}", "grpo"]


def trls_dpo(start, reference, rows, folder):
    """The loss of one batch, and its gradient."""
    import trl
    from datasets import Dataset

    settings = dict(beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
    config = trl.DPOConfig(str(folder), per_device_train_batch_size=len(rows), **settings)
    options = dict(args=config, train_dataset=Dataset.from_list(rows), processing_class=tiny.make_tokenizer(None))
    trainer = trl.DPOTrainer(naive.load(start), naive.load(reference), **options)
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    return loss.item(), {name: x.grad.tolist() for name, x in trainer.model.named_parameters(prefix="model")}


def test_the_dpo_recipe_has_trls_loss_and_gradient(apart, small, recipe, tmp_path):
    start, reference = (
        tiny.build("llama", tmp_path / x, seed, tokenizer=tiny.make_tokenizer(None)) for seed, x in enumerate("ab")
    )
    rows = [{"prompt": f"{n}+1=", "chosen": str(n + 1) * n, "rejected": "no idea"[n:]} for n in range(1, 5)]
    options = dict(model=start, reference=reference, dataset=write_jsonl(tmp_path / "pairs.jsonl", rows), beta=0.3)
    run = train(recipe("dpo"), **small("gpo", **options, steps=1, prompts_per_step=4, kl_coef=0.0))
    loss, expected = apart(trls_dpo, start, reference, rows, tmp_path / "trl")
    assert metrics(run)[0]["dpo_loss"] == pytest.approx(loss, rel=1e-5) and abs(loss - math.log(2)) > 0.05
    assert_same_gradient(gradient(run, 1), {name: torch.tensor(x) for name, x in expected.items()})
