"""The commands that time a step count the right work. No test here judges a time."""

from functools import partial

import pytest
import torch
from processes import as_main, fork
from support import ROOT

from benchmark import speed, step_profile
from benchmark.lab.workloads import ONLINE, Workload
from benchmark.lib.files import read_jsonl, write_jsonl
from common.fast.cpu import linear


@pytest.mark.skipif(not linear.ENABLED or torch.cuda.is_available(), reason="profiles an x86 CPU")
def test_the_profile_counts_the_multiplications_of_every_pass(model, tmp_path, monkeypatch):
    questions = write_jsonl(tmp_path / "train.jsonl", [{"question": f"{n} + 1", "answer": "2"} for n in range(4)])
    counted = []
    for tokens in (8, 16):
        monkeypatch.setitem(step_profile.WORKLOADS, "grpo-short", Workload("grpo", ONLINE | {"max_new_tokens": tokens}))
        run = step_profile.measure(step_profile.Args(gsm8k=str(questions), model=str(model())))
        counted.append(run["flops"])
    assert 0 < counted[0] < counted[1] <= 2 * counted[0]
    assert sum(run["parts"].values()) <= run["seconds"] + 0.05  # no operation is counted twice


@pytest.mark.slow
def test_both_trainers_get_the_same_tokens_to_fine_tune_on(model, tmp_path, monkeypatch):
    def in_a_fork(words, folder):
        result = fork(partial(as_main, [*words, "--output-dir", str(folder / "run")]))
        assert result.returncode == 0, result.stderr[-3000:]
        return {"rows": read_jsonl(folder / "run/metrics.jsonl"), "rss_gib": 1}

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(speed, "train", in_a_fork)
    rows = write_jsonl(tmp_path / "train.jsonl", [{"question": f"{n} + 1", "answer": "2" * n} for n in range(1, 9)])
    options = dict(workloads=("sft",), prompts_per_step=(4,), micro_batches=(2,), results=tmp_path)
    speed.main(speed.Args(gsm8k=rows, model=model(), **options))
    ours, theirs = read_jsonl(tmp_path / "speed.jsonl")
    assert ours["completion_tokens"] == theirs["completion_tokens"] > 4
    assert theirs["flags"]["micro_batch"] == 2 and "| sft | 4 |" in (tmp_path / "speed.md").read_text()
