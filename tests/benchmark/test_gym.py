"""The examples behind `gym` and `countdown` write sound data, and `make gym` walks the whole path."""

import os
from functools import partial
from unittest.mock import Mock

import pytest
from processes import as_main, fork

from benchmark import gym
from benchmark.lib.files import read_jsonl
from common.errors import UserError
from common.extras.answers.rewards import countdown as countdown_reward
from examples import countdown
from examples import gym as example


@pytest.mark.parametrize("task", example.TASKS)
def test_held_out_questions_are_never_trained_on(tmp_path, task):
    example.main(tmp_path, task)
    names = "train", "demonstrations", "test", "harder"
    train, shown, test, harder = ({x["question"] for x in read_jsonl(tmp_path / f"{name}.jsonl")} for name in names)
    assert len(shown) == 32 and shown < train and len(test) == 200 and harder and not train & (test | harder)


def test_the_next_seed_has_other_questions_and_an_unknown_task_is_refused(tmp_path):
    first, second = ({*example.problems("word_sequence_reversal", {}, 100, seed)} for seed in (0, 1))
    assert not first & second
    with pytest.raises(UserError, match="Choose --task from word_sequence_reversal"):
        example.main(tmp_path, "chess")


def test_the_reward_gives_no_partial_credit_and_no_constant_beats_the_baseline(tmp_path):
    assert example.exact([" 1\n", "17"], ["1", "1"]) == [1, 0]
    example.main(tmp_path, "chain_sum")
    rows = read_jsonl(tmp_path / "test.jsonl")
    answers = [row["answer"] for row in rows]
    assert sum(example.constant([row["commonest"] for row in rows], answers)) == max(map(answers.count, answers))


def test_countdowns_baseline_is_the_reward_of_adding(tmp_path):
    countdown.main(tmp_path)
    rows = read_jsonl(tmp_path / "test.jsonl")
    nums, targets = ([row[name] for row in rows] for name in ("nums", "target"))
    sums = [[{"role": "assistant", "content": " + ".join(map(str, numbers))}] for numbers in nums]
    assert countdown_reward(sums, nums, targets) == countdown.always_add(nums, targets)
    assert countdown.only_adds(["1 + 2 + 3", "1 + 2 - 3", "6"]) == [1, 0, 0]


@pytest.mark.slow
def test_make_gym_runs_its_stages_and_a_second_call_repeats_no_training(model, tmp_path, monkeypatch, capfd):
    def literal(commands, *rest):
        """The same commands, with a tiny model and one step."""
        (command,) = plain(commands, *rest)
        command = command.replace("--steps 80", "--steps 1").replace("--steps 8", "--steps 1")
        return [command if "examples.gym" in command or "sft/model" in command else f"{command} --model {model()}"]

    def in_a_fork(words, cwd):
        ended = fork(partial(os.chdir, cwd), partial(as_main, words[1:]))
        print(ended.stdout, ended.stderr)
        return ended

    plain = gym.literal
    monkeypatch.setattr(gym, "literal", literal)
    monkeypatch.setattr(gym, "subprocess", Mock(run=in_a_fork))
    for _ in range(2):
        gym.main(gym.Args("chain_sum", results=tmp_path))
        _, last = read_jsonl(tmp_path / "chain_sum/grpo-10/metrics.jsonl")
        held_out, harder = (last[f"eval/{name}/reward/exact/mean"] for name in ("test", "harder"))
        assert f"| Fine-tuned, and then GRPO | {held_out:.3f} | {harder:.3f} |" in capfd.readouterr().out
