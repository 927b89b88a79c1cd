"""Copies of the scripts, changed as a researcher would. Most of the changes are those of examples/recipes."""

import importlib
import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import make_dataclass
from unittest.mock import Mock

import pytest
import torch
from support import DIGITS, ROOT, assert_naive_gradient, assert_same_gradient, assert_same_run, function

import grpo
from benchmark.check import Check
from benchmark.lab import naive
from benchmark.lab.recipes import RECIPES, write_recipe
from benchmark.lab.runs import gradient, metrics, rollouts, tensors, train, weights
from benchmark.lib import tiny
from benchmark.lib.files import write_jsonl
from common import Meter, launch
from common.episodes import Episode
from common.errors import UserError


def distance(a, b, step):
    ours, theirs = (torch.cat([x.flatten() for _, x in sorted(gradient(run, step).items())]) for run in (a, b))
    return (ours - theirs).norm() / theirs.norm()


def resumed(name, flags, unbroken):
    shutil.copytree(unbroken, flags["output_dir"], ignore=shutil.ignore_patterns("step-000002"))
    return train(name, **flags, resume=True)


NEEDED = {"sapo": "--epochs 2", "stale-rollouts": "--ratio-to-sampler", "exact-kl": "--kl-coef 0.1 --lora-rank 2"}
NEEDED |= {"moving-reference": "--kl-coef 0.1 --reference-mix 0.5", "two-sided-clip": "--epochs 2 --delta 1.25"}
NEEDED["reinforce-plus-plus"] = "--kl-coef 0.1"


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_passes_the_check_which_runs_all_its_lines(tmp_path, title):
    write_recipe(title, tmp_path / "mine.py")
    check = Check(str(tmp_path / "mine.py"), NEEDED.get(title, "").split(), tmp_path)
    assert [*check.failures()] == (["fsdp"] if title == "adafactor" else []) and not check.untried()


@pytest.mark.parametrize("title", RECIPES)
def test_git_and_patch_make_the_same_fork_and_the_guide_lists_it(tmp_path, title):
    script = re.search(r"^--- a/(\S+)", RECIPES[title].read_text(), re.M)[1]
    shutil.copy(ROOT / script, tmp_path)
    subprocess.run(["git", "apply", RECIPES[title]], cwd=tmp_path, check=True)
    write_recipe(title, tmp_path / "mine.py")
    assert (tmp_path / script).read_text() == (tmp_path / "mine.py").read_text() != (ROOT / script).read_text()
    assert f"recipes/{title}.diff) | `{script}` |" in (ROOT / "docs/forking.md").read_text()


def test_the_curriculum_leaves_out_prompts_whose_rewards_are_constant(light, recipe, tmp_path):
    rows = [{"prompt": f"say {n}", "level": level} for n, level in enumerate((0.0, None, 1.0, None))]
    options = {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "reward": "benchmark.lib.trials:reward"}
    run = train(recipe("curriculum"), **light("grpo", **options, steps=4, prompts_per_step=2, group_size=8))
    chosen = [{group["prompt"] for group in rollouts(run, step)} for step in range(1, 5)]
    assert len(chosen[0] | chosen[1]) == 4 and chosen[2] == chosen[3] == {"say 1", "say 3"}


def test_reinforce_plus_plus_standardizes_each_tokens_return_over_the_step(recipe):
    module = importlib.import_module(recipe("reinforce-plus-plus"))
    episodes = [Episode(None, ids=[0] * n, chosen=[True] * n, reward=r) for n, r in ((2, 1.0), (1, math.nan), (2, 0.0))]
    policy, reference = (Mock(log_probs=lambda *_, x=x: x * torch.arange(1.0, 6)) for x in (-1, -2))
    args = module.Args(group_size=1, kl_coef=0.1)
    found = module.prepare(policy, reference, None, episodes, args, Meter()).tokens["advantage"]
    returns = torch.tensor([1 - 0.3, 1 - 0.2, -0.9, -0.5])
    assert found[2] == 0
    torch.testing.assert_close(found[[0, 1, 3, 4]], (returns - returns.mean()) / (returns.std() + 1e-4))


def test_masked_importance_sampling_drops_tokens_on_both_sides(recipe):
    module = importlib.import_module(recipe("masked-importance-sampling"))
    ratios = torch.tensor([0.4, 0.6, 1.9, 2.1])
    assert module.tis_weights(ratios.log(), 0 * ratios, module.Args()).tolist() == pytest.approx([0, 0.6, 1.9, 0])


def test_a_stale_rollout_was_sampled_that_many_steps_earlier(light, recipe):
    name, options = recipe("stale-rollouts"), {"steps": 4, "kl_coef": 0.0}
    assert metrics(train(name, **light("grpo", **options, staleness=0))) == metrics(
        train("grpo", **light("grpo", **options))
    )
    fresh, *stale = (row["sampler_gap"] for row in metrics(train(name, **light("grpo", **options, staleness=2))))
    assert fresh < 1e-4 < 0.02 < min(stale)
    corrected = metrics(train(name, **light("grpo", **options, ratio_to_sampler=True)))
    assert corrected[0]["clip_fraction"] == 0 < corrected[-1]["clip_fraction"]


def test_remax_differs_and_learns(small, recipe):
    name = recipe("remax")
    assert distance(train(name, **small("rloo", steps=1)), train("rloo", **small("rloo", steps=1)), 1) > 0.1
    options = {"reward": DIGITS, "steps": 25, "save_every": 0, "kl_coef": 0.0, "max_new_tokens": 4, "group_size": 8}
    rows = metrics(train(name, **small("rloo", **options)))
    assert rows[-1]["reward/mean"] > rows[0]["reward/mean"] + 0.3


def test_an_entropy_bonus_reaches_constant_groups(small, recipe):
    options = {"reward": function("constant"), "kl_coef": 0.0, "steps": 6, "save_every": 0}
    assert {row["grad_norm"] for row in metrics(train("grpo", **small("grpo", **options)))} == {0}
    rows = metrics(train(recipe("entropy-bonus"), **small("grpo", **options)))
    assert rows[-1]["entropy"] > rows[0]["entropy"] + 0.1


def test_replayed_episodes_are_trained_and_survive_a_resume(small, recipe):
    name, options = recipe("replay"), {"learning_rate": 0.0, "kl_coef": 0.0, "loss_type": "grpo"}
    replayed, plain = (train(script, **small("grpo", **options)) for script in (name, "grpo"))
    first, second = gradient(plain, 1), gradient(plain, 2)
    assert_same_gradient(gradient(replayed, 2), {key: (first[key] + second[key]) / 2 for key in first})
    assert_same_run(resumed(name, small("grpo", **options), replayed), replayed, 2)


def test_adafactor_differs_and_resumes_but_not_from_adamw(small, fork, recipe):
    name = recipe("adafactor")
    unbroken = train(name, **small("grpo"))
    assert metrics(unbroken)[1]["kl"] != metrics(train("grpo", **small("grpo")))[1]["kl"]
    assert_same_run(resumed(name, small("grpo"), unbroken), unbroken, 2)
    with pytest.raises(UserError, match="the state of Adafactor, and this run has AdamW"):
        resumed(fork("grpo"), small("grpo"), unbroken)


@pytest.mark.parametrize("epochs", [1, 2])
def test_sapo_is_grpo_until_a_rollout_is_reused(small, recipe, epochs):
    options = {"steps": 1, "epochs": epochs, "kl_coef": 0.0}
    sapo = train(recipe("sapo"), **small("grpo", **options))
    plain = train("grpo", **small("grpo", **options, loss_type="grpo"))
    assert distance(sapo, plain, 1) < 1e-5 if epochs == 1 else distance(sapo, plain, 1) > 0.01


def trained(name, small, **options):
    """The flags of a finished run."""
    flags = small("grpo", **options)
    train(name, **flags)
    return flags


@pytest.mark.slow
def test_a_moving_reference_is_the_average_of_the_policies(small, recipe, tmp_path):
    start = tiny.build("llama", tmp_path / "start", dtype=torch.bfloat16)
    flags = trained(recipe("moving-reference"), small, model=start, reference_mix=0.5)
    mixed, first = naive.load(start).float(), weights(flags["output_dir"], 1)
    for name, weight in mixed.named_parameters(prefix="model"):
        weight.data = (weight.data + first[name]) / 2
    mixed.save_pretrained(tmp_path / "mixed")
    assert_naive_gradient("grpo", flags | {"reference": str(tmp_path / "mixed")})


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_a_moving_reference_keeps_small_updates_in_bfloat16(small, recipe, options):
    flags = small("grpo", precision="bfloat16", steps=1, learning_rate=1e-3, reference_mix=0.01, **options)
    stored = tensors(train(recipe("moving-reference"), **flags), 1)
    name = next(key.removeprefix("weights/") for key in stored if re.search("weights/.*up_proj.(lora_B|weight)", key))
    start = 0 if options else naive.load(flags["model"]).get_parameter(name.removeprefix("model."))
    moved, own = (stored[key] - start for key in (f"modules/reference/{name}", f"weights/{name}"))
    torch.testing.assert_close(moved, own / 100, rtol=0, atol=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_an_exact_kl_has_the_gradient_of_the_sum_over_the_vocabulary(small, recipe, monkeypatch, options):
    def forward(model, group, i, flags):
        """The KL is computed here, and `k3` only hands it on."""
        logp, hidden = plain_forward(model, group, i, flags)
        logp.whole = (model.get_output_embeddings()(hidden) / flags["temperature"]).log_softmax(1)
        return logp, hidden

    flags = trained(recipe("exact-kl"), small, kl_coef=3.0, **options)
    plain_forward = naive.forward
    monkeypatch.setattr(naive, "forward", forward)
    monkeypatch.setattr(naive, "k3", lambda logp, ref: (logp.whole.exp() * (logp.whole - ref.whole)).sum(1))
    assert_naive_gradient("grpo", flags)


@pytest.mark.slow
def test_stages_share_the_plain_runs_first_half_and_then_branch(small, recipe):
    flags = trained(recipe("staged-sampling"), small, max_new_tokens=6)
    staged, plain = rollouts(flags["output_dir"], 1), rollouts(train("grpo", **small("grpo", max_new_tokens=6)), 1)
    for ours, theirs in zip(staged, plain, strict=True):
        assert {tuple(ids[:3]) for ids in ours["completion_ids"]} == {tuple(theirs["completion_ids"][0][:3])}
    assert max(len({tuple(ids) for ids in group["completion_ids"]}) for group in staged) == 3
    assert max(row["sampler_gap"] for row in metrics(flags["output_dir"])) < 1e-4
    assert_naive_gradient("grpo", flags)


def test_a_moving_reference_that_is_not_saved_earns_a_warning(small, recipe, capsys):
    train(recipe("moving-reference", ", reference=reference)", ")"), **small("grpo", steps=0))
    assert "a resume will reset the moving reference" in capsys.readouterr().out


def test_forced_tokens_are_marked_in_the_rollouts_and_not_trained_on(small, recipe):
    second = "        sample(policy, mine, "
    force = "        [e.extend([20, 21], chosen=False) for e in mine if not e.finished]\n"
    flags = small("grpo")
    groups = rollouts(train(recipe("staged-sampling", second, force + second), **flags))
    assert any(mask[5:7] == [0, 0] for group in groups for mask in group.get("completion_masks", ()))
    assert_naive_gradient("grpo", flags)


QUANTILE = """\
+    read = torch.isin(owner, torch.tensor(useful))
+    for flat in (*policy.read(episodes, useful), policy.log_probs(episodes, useful)):
+        assert torch.equal(flat.isnan(), ~read)
+    meter.set({"median": flat.quantile(0.5)})
+    tokens["advantage"] *= flat >= flat.quantile(0.5)
     experience = Experience(episodes, lengths, set(useful), tokens)
"""


def test_skipped_episodes_cannot_pass_for_data(light, fork, capsys):
    flags = light("grpo", reward=function("sometimes_constant"), kl_coef=0.0, steps=1)
    assert metrics(train(fork("grpo", QUANTILE), **flags))[0]["median"] is None
    assert "no learning signal" in capsys.readouterr().out


def test_a_value_that_cannot_be_carried_is_refused_after_one_step(small, recipe):
    flags = small("grpo", steps=9, save_every=0)
    with pytest.raises(UserError, match="carried/replay/episodes, because of .*numpy"):
        train(recipe("replay", "replay.episodes, episodes\n", "[], np.ones(2)\n"), **flags)
    assert len(metrics(flags["output_dir"])) == 1


def test_a_subclass_that_gives_a_flag_a_new_default_keeps_its_range():
    flags = make_dataclass("Args", [("keep_checkpoints", int, 5)], bases=(grpo.Args,), kw_only=True)
    with pytest.raises(UserError, match="--keep-checkpoints must be greater"):
        flags(keep_checkpoints=0).check()


def test_a_run_bears_its_scripts_name_and_keeps_each_text(small, fork, tmp_path, capsys):
    flags, first = small("grpo", resume=True), (ROOT / "grpo.py").read_text()
    folder = train(fork("grpo"), **flags)
    card = (folder / "model/README.md").read_text()
    assert json.loads((folder / "config.json").read_text())["script"] == "mine"
    assert "mine.py" in card and "grpo.py" not in card
    train("mine", **flags | {"steps": 3})
    train(fork("grpo", " import math\n+import os\n"), **flags | {"steps": 4})
    kept = {path.name: path.read_text() for path in folder.glob("*.py")}
    assert kept == {"mine.py": first, "mine.from-step-000004.py": (tmp_path / "mine.py").read_text()}
    assert capsys.readouterr().out.count("The script differs") == 1


def test_a_forks_own_flags_are_its_own_business(small, fork):
    diff = "+    gamma: float = 1.0\n+    bonus: float = 0.0\n     mask_truncated: bool = False"
    name, flags = fork("grpo", diff), small("grpo", steps=1, gamma=2.0, bonus=-1.0)
    assert json.loads((train(name, **flags) / "config.json").read_text())["bonus"] == -1
    with pytest.raises(UserError, match="--temperature must be greater"):
        train(name, **small("grpo", temperature=0.0))


def test_a_flag_can_be_fixed_on_resume(small, fork):
    name = fork("grpo", "+    depth: Fixed[int] = 1\n     mask_truncated: bool = False")
    flags = small("grpo", steps=1, resume=True)
    train(name, **flags)
    with pytest.raises(UserError, match="--depth was 1, and is now 2"):
        train(name, **flags, depth=2)


def test_a_renamed_flag_still_reaches_the_policy(light, fork, tmp_path):
    name, flags = fork("grpo"), light("grpo", steps=1)
    path = tmp_path / "mine.py"
    path.write_text(path.read_text().replace("args.temperature", "args.tau").replace("  temperature:", "  tau:"))
    flags["tau"] = flags.pop("temperature")
    assert metrics(train(name, **flags))[0]["sampler_gap"] < 1e-4


def test_help_leads_with_the_flags_that_most_runs_set_and_then_the_papers(fork, monkeypatch, capsys):
    module = importlib.import_module(fork("ppo"))
    monkeypatch.setattr(sys, "argv", ["mine.py", "--help"])
    with pytest.raises(SystemExit):
        launch(module.main, module.Args)
    printed = capsys.readouterr().out
    places = [
        printed.index(f"--{flag} ") for flag in ("model", "output-dir", "steps", "clip-low", "gamma", "kl-target")
    ]
    assert places == sorted(places) and "Hub id or" in printed
