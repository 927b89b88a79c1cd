"""Programs written against a release keep working.

tests/released has the first release's names and scripts (commit 4367323). tests/released/second has the second
release's flags, documented interface and grpo.py (commit 1e082d9). Their own `update` logs `entropy` over the trained
tokens alone, so that metric differs from today's. third.json has what commit 633a8c3 added to the interface.
"""

import importlib
import inspect
import json
import shutil
import sys
from dataclasses import make_dataclass
from functools import partial, reduce
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import torch
from processes import fork as in_process
from processes import import_from
from released import api
from released.members import has_every_member
from support import ROOT, SCRIPTS, assert_same_run, command, function

from benchmark import naive
from benchmark.runs import train, weights
from common import attention, decoding, launch
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.models import LogitTransform, Source
from common.policy import Policy, Settings
from common.run import Run
from common.tokenizer import Tokenizer


@pytest.mark.parametrize("pinned", ["api.json", "second/api.json", "third.json"])
def test_every_name_and_argument_is_where_it_was(pinned):
    pytest.importorskip("triton")
    for name, released in json.loads((Path(api.__file__).parent / pinned).read_text()).items():
        module, path = name.split(":")
        value = reduce(getattr, path.split("."), importlib.import_module(module))
        if released is None:
            continue
        now = api.describe(value)
        if path == "Args":  # flags go by name
            released, now = ([word.replace("*", "") for word in words] for words in (released, now))
        else:
            positional = [word for word in released if "*" not in word]
            assert now[: len(positional)] == positional, name
        assert set(released) <= set(now), name
        assert all("=" in word for word in set(now) - set(released)), name


def test_live_objects_have_every_attribute_that_a_release_gave_them(light):
    check = partial(has_every_member, light("grpo", steps=1), light("gpo", steps=1))
    result = in_process(partial(import_from, ROOT), check)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("common.linear.ENABLED", "common.fast.cpu.linear.ENABLED"),
        ("common.linear.reroute", "common.fast.patches.reroute"),
        ("common.models.load", "common.models.loader.load"),
    ],
)
def test_patching_through_either_path_reaches_the_other(old, new):
    for patched, seen in (old, new), (new, old):
        with patch(patched, "marker"):
            assert resolve_name(seen) == "marker"
        assert resolve_name(old) is resolve_name(new) != "marker"


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_fork_with_its_own_flags_and_main_can_import_the_rest(small, data, monkeypatch, script):
    fork, todays = (importlib.import_module(name) for name in (f"released.{script}", script))
    flags = small(script, eval_dataset=data["text"], steps=1) | ({"loss_type": "dr_grpo"} if script == "grpo" else {})
    expected = train(script, **flags | {"output_dir": flags["output_dir"] + "-whole"})
    for name, value in vars(fork).items():
        if inspect.isfunction(value) and value.__module__ == fork.__name__ and name != "main":
            monkeypatch.setattr(fork, name, getattr(todays, name))
    monkeypatch.setattr(sys, "argv", command(script, **flags))
    launch(fork.main, fork.Args)
    torch.testing.assert_close(weights(flags["output_dir"], 1), weights(expected, 1))


def test_a_released_policy_gives_zeros_for_what_it_skips(model):
    episodes = [Episode(Prompt([9, 10]), ids=[11], chosen=[True])] * 2
    logp, entropy = Policy(Tokenizer(Source(model())), Settings(longest=9)).read(episodes, [1])
    assert logp[1] < logp[0] == 0 == entropy[0]


def test_a_run_that_is_made_directly_keeps_its_seed_and_stores_what_json_takes(model, tmp_path, capsys):
    class Subclass(Run):
        pass

    inner = make_dataclass("Inner", ["x"])
    state = make_dataclass("State", ["nested", "counts"])(inner(1), {1: 2})
    policy = Policy(Tokenizer(Source(model())), Settings(longest=9))

    def start(seed):
        run = Subclass("mine", {"seed": seed}, output_dir=str(tmp_path), steps=1, resume=True)
        run.start(policy, torch.optim.SGD(policy.parameters()), state=state)
        return run

    run = start(0)
    with run.step(1):
        pass
    run.finish()
    assert "will come back as JSON" in capsys.readouterr().out
    with pytest.raises(UserError, match="--seed was 0"):
        start(5)
    state.counts = None
    start(0).finish()
    assert (state.nested, state.counts) == ({"x": 1}, {1: 2})


def test_the_released_decoder_and_its_parts_give_the_models_own_logits(model):
    stock, prompts = naive.load(model()), [[9, 10, 11], [12]]
    with torch.no_grad():
        expected = torch.stack([stock(torch.tensor([[*ids, 20]])).logits[0, -1] for ids in prompts])
        attention.install(stock)
        decoder = decoding.SharedDecoder(stock, [Episode(Prompt(ids)) for ids in prompts], 2, 64, static=True)
        decoder.advance(torch.tensor([20, 20]), [False, False])
        torch.testing.assert_close(decoder.logits, expected)

        cache, paths = decoding.Cache(torch.tensor([3, 1]), 1, 2, 2), torch.tensor([[0, 1, 2], [3, 0, 0]])

        class Storing(attention.PackedLayout):
            def attend(self, module, q, k, v, *rest):
                cache.store_prompts(module.layer_idx, torch.arange(2), paths, k, v)
                return super().attend(module, q, k, v, *rest)

        layout = Storing(torch.tensor([3, 3, 3, 4]), torch.device("cpu"))
        stock.model(torch.tensor([[9, 10, 11, 12]]), position_ids=torch.tensor([[0, 1, 2, 0]]), layout=layout)
        state, cursor = torch.tensor([[20, 3, 0], [20, 1, 1]]), torch.tensor([0])
        logits = decoding.compiled_step()(stock, LogitTransform.of(stock), cache, state, cursor, torch.arange(1))
        torch.testing.assert_close(logits, expected)


OPTIONS = {
    "grpo": {"epochs": 2, "minibatches": 2, "mask_truncated": True, "dynamic_sampling_rounds": 1},
    "rloo": {"turns": True, "lora_rank": 2, "kl_coef": 0.0},
    "ppo": {"train_layers": 1, "value_layers": 1, "kl_target": 0.01, "scale_rewards": "running"},
    "gpo": {"fast_path": False},
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_released_script_makes_the_same_run_as_todays_and_can_hand_it_over(small, data, model, script):
    options = (
        OPTIONS[script] | {"eval_dataset": data["text"]} | ({"teacher": model("qwen3")} if script == "grpo" else {})
    )
    flags = small(script, **options)
    fork, todays = train(f"released.{script}", **flags), train(script, **small(script, **options))
    # The released advantage figures count masked tokens, which no teacher has read. And a released token loop computes
    # earlier turns again, which rounds otherwise.
    but = ("entropy", *{"grpo": ["advantage/"], "rloo": ["sampler_gap"]}.get(script, []))
    assert_same_run(fork, todays, 2, but)
    shutil.rmtree(fork / "checkpoints/step-000002")
    assert_same_run(train(script, **flags, resume=True), todays, 2, but)


def test_a_released_script_reports_the_same_when_it_trains_on_nothing(light, capsys):
    options = {"reward": function("constant"), "kl_coef": 0.0}
    fork = train("released.grpo", **light("grpo", **options))
    assert "no learning signal" in capsys.readouterr().out
    assert_same_run(fork, train("grpo", **light("grpo", **options)), 2, but="entropy")


@pytest.mark.parametrize("options", [{}, {"fast_path": False, "turns": True, "lora_rank": 2}], ids=["fast", "plain"])
def test_a_fork_of_the_second_release_makes_the_same_run_as_today(light, data, model, options):
    options = options | OPTIONS["grpo"] | {"eval_dataset": data["text"], "teacher": model("qwen3"), "tis_cap": 2.0}
    fork, todays = (train(script, **light("grpo", **options)) for script in ("released.second.grpo", "grpo"))
    assert_same_run(fork, todays, 2, but="entropy")
