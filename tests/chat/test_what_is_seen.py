"""Rewards, environments and teachers see what the policy saw and did."""

import json
from pathlib import Path

import pytest
import transformers
from support import function

from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib import tiny
from benchmark.lib.files import write_jsonl
from common import Tokenizer
from common.episodes import Episode
from common.errors import UserError
from common.rewards.scoring import Reward
from common.task import Task


def played(task, text, turns=1):
    """The episode, and what a reward is shown of it."""
    episode, seen = Episode(task.train[0]), {}
    task.rewards.rewards = [Reward("spy", lambda conversation, completions: seen.update(locals()) or [0], 1)]
    for _ in range(turns):
        episode.extend([*task.tokenizer.encode(text), task.tokenizer.stop_ids[0]], chosen=True)
        episode.finished = True
        task.respond([episode])
    task.score([episode], 1)
    return episode, seen["conversation"][0], seen["completions"][0]


def task_of(folder, tmp_path, row, chat_template=True, **options):
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    tokenizer = Tokenizer(str(folder), chat_template=chat_template)
    return Task(tokenizer, dataset=[data], reward=["none"], max_new_tokens=9, **options)


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        ({"system": "used", "prompt": "hi"}, None),
        ({"prompt": [{"role": "system", "content": "replaced"}, {"role": "user", "content": "hi"}]}, "used"),
    ],
)
def test_the_conversation_has_the_system_prompt_that_was_used(model, tmp_path, row, flag):
    _, conversation, _ = played(task_of(model(), tmp_path, row, system_prompt=flag), "ho")
    assert [message["content"] for message in conversation] == ["used", "hi", "ho"]


def test_an_environment_is_shown_the_last_turn_too(model, tmp_path):
    task, shown = task_of(model(), tmp_path, {"prompt": "hi"}, env=function("echo"), max_turns=3, system_prompt="s"), []
    task.environment.function = lambda messages, row: shown.append(messages) or "more"
    episode, conversation, _ = played(task, "ho", turns=3)
    assert [len(messages) for messages in shown] == [3, 5, 7] and shown[-1] == conversation and episode.finished


def test_a_continuation_keeps_its_leading_space(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", *"sumia24"]
    spaced = transformers.LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    spaced.chat_template = "{% for m in messages %}{{ m.content }}{% if not loop.last %} {% endif %}{% endfor %}"
    folder = tiny.build("llama", tmp_path / "start", tokenizer=spaced)
    assert played(task_of(folder, tmp_path, {"prompt": "sum is"}, chat_template=False), "42")[2] == " 42"
    prefill = [{"role": "user", "content": "sum"}, {"role": "assistant", "content": "is"}]
    assert played(task_of(folder, tmp_path, {"prompt": prefill}), "42")[1][-1]["content"] == "is 42"
    assert played(task_of(folder, tmp_path, {"prompt": "sum"}), "42")[2] == "42"


def test_the_seed_decides_what_an_environment_draws(light, data):
    def run(seed):
        options = {"env": function("Dice"), "reward": "none", "eval_dataset": data["text"], "eval_every": 1}
        return train("grpo", **light("grpo", **options, max_new_tokens=2, seed=seed))

    first, again, other = (run(seed) for seed in (0, 0, 1))
    tasks = [[set(group["rewards"]) for group in rollouts(folder)] for folder in (first, again, other)]
    assert tasks[0] == tasks[1] != tasks[2] and all(len(rewards) == 1 for rewards in tasks[0])
    assert len(set().union(*tasks[0])) == 10 and len({row["eval/reward/mean"] for row in metrics(first)}) == 1


def test_a_teacher_with_another_end_token_is_refused(light, tmp_path):
    path = Path(tiny.build("llama", tmp_path), "generation_config.json")
    path.write_text(json.dumps({"eos_token_id": tiny.VOCABULARY["<video>"]}))
    with pytest.raises(UserError, match="ends a completion with .*<video>.*, and .* with </s>"):
        train("grpo", **light("grpo", teacher=str(tmp_path)))
