"""TRL trains on our task under our flags, and reaches our weights from our completions."""

from functools import partial

import pytest
from processes import as_main, fork
from support import DIGITS, ROOT

from benchmark import lockstep, plot, tiny, trl_peer
from benchmark.curves import read_curves
from benchmark.measure import flags
from benchmark.runs import metrics, train
from common.errors import UserError


@pytest.mark.parametrize("case", [2, 6, 10, 11, 15])
def test_trl_reaches_the_same_weights(case):
    script, options = lockstep.SAME[case]
    result = lockstep.compare(script, options)
    assert result["gap"] < lockstep.TOLERANCE and result["clipped"] > 0


def test_the_smallest_known_difference_is_seen():
    script, options, theirs = lockstep.DIFFERENT["Weight decay"]
    assert lockstep.compare(script, options, **theirs)["gap"] > 2 * lockstep.TOLERANCE


def test_a_flag_that_would_not_reach_trl_is_refused():
    with pytest.raises(UserError, match="no translation of --lora-rank, --tis-cap"):
        trl_peer.Recorder("grpo", trl_peer.flags_of("grpo")(lora_rank=2, tis_cap=2.0))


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
    result = fork(partial(as_main, peer), partial(as_main, evaluate))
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
    assert [label.split()[0] for label in plot.experiments([folder, ours])] == [f"trl-{script}", "grpo"]
