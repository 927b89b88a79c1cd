"""A fork that would silently do something else is stopped or warned. An ordinary run is left alone."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
from processes import as_main, fork, on_ranks
from support import ROOT, command

import grpo
from benchmark.lab.runs import metrics, train
from common.run.arguments import parse

ORDINARY = [
    ("llama", {}),
    ("llama", {"precision": "bfloat16", "lora_rank": 2}),
    ("llama", {"precision": "bfloat16", "lora_rank": 2, "load_in_4bit": True}),
    ("qwen3_moe", {"precision": "bfloat16"}),
]


@pytest.mark.slow
def test_neither_guard_fires_in_an_ordinary_run(small):
    runs = [small("grpo", name, kl_coef=0.0, save_every=0, **options) for name, options in ORDINARY]
    printed = on_ranks(2, *(partial(train, "grpo", **flags) for flags in runs))
    assert "sampler_gap" not in printed
    assert all(row["grad_norm"] > 0 for flags in runs for row in metrics(flags["output_dir"]))


def test_ranks_that_go_around_ddp_are_stopped(light, tmp_path):
    flags, script = light("grpo", kl_coef=0.0), tmp_path / "around.py"
    script.write_text((ROOT / "grpo.py").read_text().replace("= model(batch)", "= policy(batch)"))
    result = fork(partial(as_main, [str(script), *command("grpo", **flags)[1:]]), ranks=2)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("The ranks have different gradient norms") == 1
    assert not list(Path(flags["output_dir"]).glob("checkpoints/*"))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sampler_that_differs_from_the_policy_gets_one_warning(small, monkeypatch, capsys, precision):
    sample = grpo.sample
    monkeypatch.setattr(
        grpo, "sample", lambda policy, rows, args: sample(policy, rows, grpo.replace(args, temperature=0.2))
    )
    train("grpo", **small("grpo", precision=precision, kl_coef=0.0, save_every=0))
    assert capsys.readouterr().out.count("Warning: sampler_gap is far above") == 1


@pytest.mark.parametrize("script", ["grpo", "mine"])
def test_the_config_of_another_scripts_run_names_that_script(tmp_path, monkeypatch, capsys, script):
    monkeypatch.setattr(sys, "argv", command("grpo"))
    (tmp_path / "config.json").write_text(json.dumps({"id": "0", "script": script, "steps": 7}))
    assert parse(grpo.Args, ["--config", str(tmp_path)]).steps == 7
    assert (f"is from a run of {script}.py" in capsys.readouterr().out) == (script == "mine")
