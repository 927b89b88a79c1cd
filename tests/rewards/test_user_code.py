"""What users' functions may do without wrecking a run."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from processes import as_main, fork
from support import command, function

import rloo
from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib.files import write_jsonl
from common import Tokenizer
from common.chat import user_code
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.rewards.scoring import Rewards, load_rewards

FUNCTIONS = """
import asyncio, concurrent.futures, fcntl, multiprocessing, os, signal, sys, threading, time

def size(text):
    return len(text)

def pooled(completions, **_):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        scores = pool.map(size, completions)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
    child.start()
    child.terminate()
    child.join(20)
    assert child.exitcode == -signal.SIGTERM
    return scores

def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(size, ["abc"]).get(60)

def leaves_a_child(completions, trainer_state, **_):
    if trainer_state.global_step == 1 and "DIE" in os.environ:
        if not os.fork():
            time.sleep(20)
        os._exit(9)
    return [0] * len(completions)

def exits(*_, **__):
    sys.exit(0)

async def exits_later(**_):
    sys.exit(0)

def hangs(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        time.sleep(300)
    return [0] * len(completions)

async def exits_in_a_task(**_):
    await asyncio.gather(exits_later())

def hangs_in_a_pool(completions, trainer_state, **_):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(hangs, completions, trainer_state).result()

def hangs_and_swallows(completions, trainer_state, **_):
    try:
        return hangs(completions, trainer_state)
    except:
        return [0] * len(completions)

def wanders(completions, **_):
    os.chdir("/")
    return [0] * len(completions)

def for_messages(completions, trainer_state, log_metric, max_tokens, **_):
    for value in (1, 3):
        log_metric("seen", value)
    log_metric("epoch", trainer_state.epoch)
    return [len(completion[0]["content"]) for completion in completions]

def huge(completions, **_):
    return [10**400] * len(completions)

def floods(messages, row):
    return "a" * 2**22

def halves(messages, row):
    return "\\ud800"
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return lambda name: f"{tmp_path}/mine.py:{name}"


def test_pools_and_terminate_work_under_fork(light, own):
    assert metrics(train("grpo", **light("grpo", reward=own("pooled"))))[1]["reward/mean"] > 0


def test_a_spawned_process_finds_the_function(own, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))  # or it would import pytest's
    assert user_code.load_function(own("spawned"))() == 3


def test_a_child_does_not_hold_the_folder(small, own):
    flags = small("grpo", reward=own("leaves_a_child"), resume=True)
    assert fork(partial(as_main, command("grpo", **flags)), env={"DIE": "1"}).returncode == 9
    assert len(metrics(train("grpo", **flags))) == 2


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("reward", "exits", "The reward exits raised SystemExit"),
        ("reward", "exits_later", "The reward exits_later raised SystemExit"),
        ("reward", "exits_in_a_task", "The reward exits_in_a_task raised SystemExit"),
        ("env", "exits", "mine.py:exits raised SystemExit"),
        ("reward", "for_messages", "pass --conversational"),
        ("reward", "huge", "must be finite"),
        ("env", "floods", "4,194,304 characters"),
        ("env", "halves", "surrogate"),
    ],
)
def test_what_goes_wrong_is_named(small, own, flag, name, message):
    with pytest.raises(UserError, match=message):
        train("grpo", **small("grpo", **{flag: own(name)}))


def test_a_module_that_exits_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "leaves.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="Importing leaves raised SystemExit"):
        user_code.load_function("leaves:reward")


@pytest.mark.parametrize("name", ["hangs", "hangs_in_a_pool", "hangs_and_swallows"])
@pytest.mark.slow
def test_a_function_that_hangs_is_named_and_a_signal_ends_the_run(small, own, name):
    flags = small("grpo", reward=own(name), save_every=0)
    result = fork(
        partial(exec, "from common.chat import user_code; user_code.PATIENCE = 0.3", {}),
        partial(as_main, command("grpo", **flags)),
    )
    assert result.returncode == 143 and f"The reward {name} has not returned" in result.stderr
    assert os.listdir(Path(flags["output_dir"], "checkpoints")) == ["step-000001"]


def test_changing_the_folder_does_not_move_the_run(light, own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("grpo", **light("grpo", reward=own("wanders"), output_dir="run"))
    assert len(metrics(tmp_path / "run")) == 2 and (tmp_path / "run/model").is_dir()


def test_trls_contract(light, own, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1+1", "solution": "2"}] * 10)
    rewards = [own("for_messages"), "trl.rewards:accuracy_reward"]
    row = metrics(train("grpo", **light("grpo", dataset=data, reward=rewards, conversational=True)))[1]
    assert (row["reward/seen/mean"], row["reward/epoch/mean"], row["reward/accuracy_reward/mean"]) == (2, 0.5, 0)


@pytest.mark.parametrize("column", ["max_tokens", "Max Tokens"])
def test_an_argument_that_is_also_a_column_is_refused(light, own, tmp_path, column):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1+1", column: 5}])
    with pytest.raises(UserError, match="for_messages takes `max_tokens`, which is both"):
        train("grpo", **light("grpo", dataset=data, reward=own("for_messages")))
    assert metrics(train("grpo", **light("grpo", dataset=data, reward="overlong", steps=1)))


def test_the_seed_decides_what_a_reward_draws(light):
    def rewards(*stops, seed=0):
        flags = light("grpo", reward=function("drawn"), seed=seed, resume=True)
        *_, run = [train("grpo", **flags | {"steps": steps}) for steps in stops]
        return [row["reward/mean"] for row in metrics(run)]

    first = rewards(2)
    assert first == rewards(1, 2) and len({*first, *rewards(2, seed=1)}) == 4


@pytest.mark.parametrize("options", [{"group_size": 10**6}, {"seed": 2**64}, {"top_p": 1e-50}], ids=str)
@pytest.mark.parametrize("script", ["grpo", "rloo", "ppo"])
def test_flags_out_of_reach_are_refused_at_once(script, options):
    with pytest.raises(UserError, match="--[a-z-]+ must be"):
        train(script, model="./none", **options)


def test_rewards_see_the_token_limit_that_each_episode_had(light, monkeypatch):
    def growing(policy, task, prompts, args, meter, step):
        return rollout(policy, task, prompts, replace(args, max_new_tokens=10 * step), meter, step)

    rollout = rloo.rollout
    monkeypatch.setattr(rloo, "rollout", growing)
    run = train("rloo", **light("rloo", reward="overlong", group_size=20, temperature=5.0, kl_coef=0.0))
    for group in rollouts(run):
        limit = 10 * group["step"]
        assert group["rewards"] == [min(0.8 * limit - len(ids), 0) / (limit / 5) for ids in group["completion_ids"]]
    assert any(10 < len(ids) < 16 for group in rollouts(run, 2) for ids in group["completion_ids"])


def test_max_tokens_is_the_limit_that_the_sampler_had_or_else_the_flags(model, tmp_path):
    (tmp_path / "limits.py").write_text("def seen(max_tokens):\n    return max_tokens\n")
    tokenizer = Tokenizer(model())
    rewards = Rewards(load_rewards([f"{tmp_path}/limits.py:seen"], [], tokenizer), tokenizer, max_tokens=10)
    episodes = [Episode(Prompt([9]), ids=[9], chosen=[True], limit=limit) for limit in (5, 20, 0)]
    rewards.score(episodes)
    assert [episode.reward for episode in episodes] == [5, 20, 10]
