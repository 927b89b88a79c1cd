"""gpo.py --loss-type sft imitates the right tokens, and no offline run shows the data as the model's work."""

import processes  # noqa: F401, has the check's processes forked from the tests' server
import pytest
import torch
from datasets import Dataset
from support import ROOT, assert_same_gradient
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmark.check import Check
from benchmark.lab.runs import gradient, metrics, train
from benchmark.lib.curves import read_curves
from benchmark.lib.files import write_jsonl
from common import OfflineTask, Tokenizer
from common.errors import UserError
from common.task import Task


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def imitated(model, tmp_path):
    """Rows in; out comes the trained text of each completion."""

    def load(*rows, **options):
        tokenizer, file = Tokenizer(model()), write_jsonl(tmp_path / "rows.jsonl", rows)
        task = OfflineTask(tokenizer, dataset=[file], demonstrations=True, **options)
        episodes = [episode for group in task.train for episode in group]
        assert all(tokenizer.decode(e.prompt.ids, True).endswith("<end>\nassistant:") for e in episodes)
        return [tokenizer.decode(episode.chosen_ids, True) for episode in episodes]

    return load


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"prompt": "2+2?", "completion": "it is 4", "answer": "4"}, {}, "it is 4"),
        ({"prompt": said("2+2?"), "completion": said("", "4")[1:]}, {}, "4"),
        ({"prompt": said("2+2?"), "completion": said("2+2?", "4")}, {}, "4"),
        ({"messages": said("2+2?", "it is 4"), "answer": "4"}, {}, "it is 4"),
        ({"messages": said("2+2?", "4", "and 3+3?", "6")}, {}, "4<end>6"),
        ({"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]}, {}, "4"),
        ({"question": "2+2?", "answer": "2+2=4. the answer is 4."}, {}, "2+2=4. the answer is 4."),
        ({"question": "2+2?", "answer": 4}, {}, "4"),
        ({"instruction": "add", "input": "2+2", "output": "4"}, {}, "4"),
        ({"problem": "2+2?", "answer": "4", "solution": "so 4"}, {"answer_column": "solution"}, "so 4"),
        ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, {}, "4"),
    ],
    ids=range(11),
)
def test_demonstrations_as_people_have_them(imitated, row, options, text):
    assert imitated(row, **options) == [f"{text}<end>"]


def test_only_the_best_of_scored_completions_are_imitated(imitated):
    scores = {"a": [0, 1, 1], "b": [0.5, 0, None], "c": [1, 1, 1], "d": [0.5, 0.5, 0.5], "e": [0, 0, 0]}
    rows = [{"prompt": "?", "completions": [f"{x}{i}" for i in range(3)], "rewards": r} for x, r in scores.items()]
    assert imitated(*rows) == [f"{text}<end>" for text in ("a1", "a2", "b0", "c0", "c1", "c2")]
    flat = [{"prompt": x, "completion": "1" + x, "label": x == "a"} for x in "ab"]
    assert imitated(*flat) == ["1a<end>"]
    assert imitated({"question": "a", "answer": ""}, {"question": "b", "answer": "1"}) == ["1<end>"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "response": "b"}], "line 1: no answer is among .*--answer-column"),
        ([{"messages": said("a", "b")}, {"messages": said("a")}], "line 2: the messages do not end with the assistant"),
        ([{"question": "a", "answer": ["b", "c"]}], "line 1: in the column 'answer'"),
        ([{"prompt": "a", "completions": ["b", "c"], "rewards": [0, 0]}], "none is one to imitate"),
    ],
)
def test_what_shows_nothing_to_imitate_is_refused(imitated, rows, message):
    with pytest.raises(UserError, match=message):
        imitated(*rows)


@pytest.mark.parametrize("row", [{"question": "a", "answer": "b"}, {"prompt": "a", "completion": "b"}])
def test_gpo_names_the_flag_for_data_without_scores(light, tmp_path, row):
    with pytest.raises(UserError, match="--loss-type sft"):
        train("gpo", **light("gpo", dataset=write_jsonl(tmp_path / "rows.jsonl", [row])))


def test_both_stages_hold_out_the_same_conversations(model, tmp_path):
    rows = [{"messages": said(f"{i}?", "a", "more", str(i))} for i in range(20)]
    options = {"dataset": [write_jsonl(tmp_path / "rows.jsonl", rows)], "holdout": 5}
    offline = OfflineTask(Tokenizer(model()), demonstrations=True, **options)
    online = Task(Tokenizer(model()), max_new_tokens=4, reward=["answer"], **options)
    assert [group[0].prompt.id for group in offline.held_out] == [prompt.id for prompt in online.held_out]


def test_the_loss_and_the_gradient_are_those_of_trls_sft_trainer(small, model, tmp_path):
    import trl

    rows = [{"prompt": f"add {'1+' * i}2=", "completion": f" it is {'1' * i}"} for i in range(5)]
    options = {"loss_type": "sft", "kl_coef": 0.0, "chat_template": False, "steps": 1, "micro_batch_tokens": 40}
    run = train("gpo", **small("gpo", dataset=write_jsonl(tmp_path / "rows.jsonl", rows), **options))

    settings = {"per_device_train_batch_size": 5, "max_steps": 1, "max_grad_norm": 0, "use_cpu": True, "bf16": False}
    settings |= {"save_strategy": "no", "report_to": "none"}
    settings["model_init_kwargs"] = {"dtype": torch.float32, "attention_dropout": 0.0}
    trainer, theirs = (
        trl.SFTTrainer(model(), trl.SFTConfig(tmp_path / "trl", **settings), None, Dataset.from_list(rows)),
        {},
    )

    def record(*_):
        theirs.update({name: x.grad.clone() for name, x in trainer.model.named_parameters(prefix="model")})

    with register_optimizer_step_pre_hook(record):
        loss = trainer.train().training_loss
    assert metrics(run)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert_same_gradient(gradient(run, 1), theirs)


@pytest.mark.slow
def test_fine_tuning_passes_the_check(tmp_path):
    assert not Check(str(ROOT / "gpo.py"), ["--loss-type", "sft"], tmp_path).failures()


@pytest.mark.parametrize("loss_type", ["sft", "probability"])
def test_an_offline_run_claims_no_reward_of_its_own(light, data, capsys, loss_type):
    run = train("gpo", **light("gpo", loss_type=loss_type, eval_dataset=data["text"]))
    printed, card, curves = "".join(capsys.readouterr()), (run / "model/README.md").read_text(), read_curves(run)
    assert "held out: " in printed and "of the data, which the model did not write" in printed and "loss=" in printed
    assert not any(x in printed for x in ("reward=", " reward/mean", "Held-out completions", "Warning: no"))
    assert '"eval/loss"' in card and "The run was offline" in card and '"eval/reward' not in card
    assert "data/length/mean" in curves and not curves.keys() & {"reward/mean", "length/mean", "eval/reward/mean"}
    assert ("data/reward/mean" in curves) == ("eval/ranked_first/reward/mean" in card) == (loss_type != "sft")
