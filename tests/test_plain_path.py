"""common/fast changes nothing but speed: `--no-fast-path` never imports it, and the folder can be deleted."""

import shutil
import sys
from functools import partial

import pytest
import torch
from processes import as_main, fork, import_from, on_ranks
from support import ROOT, SCRIPTS, assert_same_gradient, command

from benchmark.lab.runs import gradient, rollouts, train


@pytest.mark.slow
def test_without_the_folder_every_script_gives_the_same_samples_and_gradient(small, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common", ignore=shutil.ignore_patterns("fast", "__pycache__"))
    modes = dict(zip(SCRIPTS, ("ddp", "fsdp", "fsdp", "ddp"), strict=True))
    expected = {script: train(script, **small(script)) for script in SCRIPTS}
    for ranks in (1, 2):
        runs = {script: small(script, parallel=modes[script] if ranks > 1 else "ddp") for script in SCRIPTS}
        calls = [partial(train, script, **flags) for script, flags in runs.items()]
        printed = on_ranks(ranks, partial(import_from, tmp_path), *calls)
        assert "common/fast is missing" in printed and "takes the fast path" not in printed
        for script, flags in runs.items():
            assert script == "gpo" or rollouts(flags["output_dir"]) == rollouts(expected[script])
            for step in (1, 2):
                assert_same_gradient(gradient(flags["output_dir"], step), gradient(expected[script], step), 1e-3)


def only_stock_code(words):
    def check(module, _):
        if type(module).__module__ not in ("common.policy", "__main__"):
            assert type(module).__module__.startswith(("torch.", "transformers.")) and "forward" not in vars(module)
            seen.add(type(module).__name__)

    seen = set()
    torch.nn.modules.module.register_module_forward_pre_hook(check)
    as_main(words)
    assert {"Linear", "LlamaAttention"} <= seen
    assert not [name for name in sys.modules if name.startswith("common.fast")]


def test_no_fast_path_runs_stock_modules_and_does_not_import_the_folder(light):
    words = command("grpo", **light("grpo", steps=1, fast_path=False, top_p=0.9))
    result = fork(partial(import_from, ROOT), partial(only_stock_code, words))
    assert result.returncode == 0, result.stderr[-3000:]
