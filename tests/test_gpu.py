"""`python -m benchmark.gpu`: on the GPUs if there are any, and otherwise a part of its rehearsal."""

import json
import os
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
from support import ROOT, command, execute, torchrun

from benchmark.gpu import learning
from benchmark.gpu.flags import Args
from benchmark.gpu.report import main
from benchmark.lab.runs import metrics
from benchmark.lib.files import STORED, read_jsonl, write_jsonl
from benchmark.lib.workloads import skewed_lengths
from common.errors import UserError

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

GPUS = os.environ["PLAINRL_GPUS"]
ON_GPU = {"CUDA_VISIBLE_DEVICES": GPUS, "PLAINRL_ON_GPU": "1", "TRITON_INTERPRET": "0"}
REHEARSED = ["log-probs", "ttention", "rotary", "graph", "offloading"]


def check(folder, *words):
    result = execute([sys.executable, "-m", "benchmark.gpu", "--results", folder, *words], ON_GPU, cwd=ROOT)
    return result, json.loads((folder / "gpu.json").read_text())


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("stage", ["kernels", "scripts", "learning"])
def test_on_the_gpus(tmp_path, stage):
    result, report = check(tmp_path, "--stages", stage, "--time-limit", "380")
    assert result.returncode == 0 and not report["rehearsal"], result.stdout


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_the_log_prob_tests_on_the_gpu():
    result = execute([sys.executable, "-m", "pytest", ROOT / "tests/kernels/test_logprobs.py"], ON_GPU)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.skipif(bool(GPUS), reason="the real thing runs instead")
def test_a_part_of_the_rehearsal(tmp_path):
    result, report = check(tmp_path, "--stages", "kernels", "scripts", "--only", *REHEARSED)
    assert result.returncode == 0, result.stdout
    assert report["rehearsal"] and "This was a rehearsal" in result.stdout and "NCCL: " in result.stdout
    checks = {name: check for stage in report["stages"].values() for name, check in stage["checks"].items()}
    assert len(checks) == 16 and {check["status"] for check in checks.values()} == {"passed"}


def test_the_time_limit_is_for_all_stages_and_the_first_is_speed(tmp_path, capsys):
    with pytest.raises(SystemExit, match="^1$"):
        main(Args(results=tmp_path, time_limit=60), started=time.monotonic() - 54.5)
    stages = json.loads((tmp_path / "gpu.json").read_text())["stages"]
    assert [*stages][0] == "speed" and capsys.readouterr().out.count("time limit of 60 seconds passed") == len(stages)
    assert not any(stage["passed"] for stage in stages.values())


def test_the_time_limit_also_ends_an_import_that_hangs(tmp_path):
    (tmp_path / "torch.py").write_text("import time\ntime.sleep(600)\n")
    result = execute(
        [sys.executable, "-m", "benchmark.gpu", "--time-limit", "3"], {"PYTHONPATH": str(tmp_path)}, cwd=ROOT
    )
    assert result.returncode == 1 and "Timeout" in result.stderr and "torch.py" in result.stderr


def stages_running(marker):
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    return [words for words in commands if marker in words and "benchmark.gpu.stage" in words]


def test_a_kill_keeps_the_checks_that_ended_and_leaves_no_process(tmp_path):
    marker, report = str(tmp_path), tmp_path / "gpu.json"
    words = ["--results", tmp_path, "--stages", "kernels", "--only", "rotary", "ttention", "graph", marker]
    with subprocess.Popen(
        [sys.executable, "-m", "benchmark.gpu", *words], cwd=ROOT, env=os.environ | ON_GPU
    ) as process:
        while process.poll() is None and not (report.exists() and '"status": "passed"' in report.read_text()):
            time.sleep(0.1)
        assert stages_running(marker)
        process.kill()
    for _ in range(30):
        time.sleep(0.1 * bool(stages_running(marker)))
    assert not stages_running(marker) and '"status": "unfinished"' in report.read_text()


@pytest.mark.skipif(bool(GPUS), reason="the real thing is too slow for a test")
def test_both_trainers_get_the_same_skewed_lengths(tmp_path):
    result, report = check(tmp_path, "--stages", "speed", "--only", "skewed")
    assert result.returncode == 0, result.stdout
    tokens = [check["figures"]["completion_tokens"] for check in report["stages"]["speed"]["checks"].values()]
    assert tokens == [sum(skewed_lengths(8, 3))] * 2 and tokens[0] < 8 * 3


def test_torchrun_takes_the_cuda_branches(light):
    flags = light("grpo", steps=1, precision="auto", kl_coef=0.0, prompts_per_step=2, max_new_tokens=4)
    rehearse = [] if GPUS else ["-m", "benchmark.gpu.rehearse"]
    result = execute([*torchrun(1), *rehearse, *command("grpo", **flags)], ON_GPU)
    assert result.returncode == 0, result.stderr[-3000:]
    assert ("This is a rehearsal" in result.stdout) != bool(GPUS) and "use plain torch" not in result.stdout
    assert 1e-4 < metrics(flags["output_dir"])[0]["sampler_gap"] < 0.2  # as in bfloat16


def test_parity_is_judged_against_the_stored_runs(tmp_path, monkeypatch):
    """The stored runs stand in for a card's, and then the same runs with no gain."""
    runs, figures, run = read_jsonl(STORED / "learning/parity.jsonl"), {}, subprocess.run
    monkeypatch.setattr(learning, "subprocess", Mock(run=lambda words: run([*words, "--reprint"], cwd=ROOT)))
    (tmp_path / "learning").mkdir()
    write_jsonl(tmp_path / "learning/parity.jsonl", runs)
    learning.parity(tmp_path, figures)
    assert all(figures[name].endswith("(agrees)") for name in ("GRPO", "RLOO", "PPO", "GPO"))
    for each in runs:
        each["curves"]["eval/reward/mean"] = [[step, 0.6] for step, _ in each["curves"]["eval/reward/mean"]]
    write_jsonl(tmp_path / "learning/parity.jsonl", runs)
    with pytest.raises(UserError, match="outside what the stored runs allow"):
        learning.parity(tmp_path, figures)
