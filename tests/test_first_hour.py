"""The first commands, under the conditions of a Mac, of Ubuntu and of Colab. Each condition is simulated."""

import os
import re
import shutil
import socket
import subprocess
import sys
from functools import partial

import nbclient
import nbformat
import pytest
from processes import as_torchrun, fork
from support import ROOT

from benchmark.lab.experiments import PARITY

# It logs its arguments, installs nothing, and makes a virtual environment whose Python is a copy of itself.
FAKE_PYTHON = """#!/bin/sh
echo "$0 $*" >> "$LOG"
case "$1 $2" in
    -c*) exit {too_old} ;;
    "-m venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; exit {no_venv} ;;
    "-m pip") exit {no_pip} ;;
esac
"""
# The real Python, with no installs and short runs.
BRIEF_PYTHON = """#!/bin/sh
case "$1 $2" in
    "-m pip") exit 0 ;;
    "-m examples.parity" | grpo.py*) exec {python} "$@" --steps 2 ;;
esac
exec {python} "$@"
"""


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def make(tmp_path):
    """Runs make in a fresh clone with such a Python. Returns the result, and the calls of any Python."""
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)

    def run(*words, env=(), **faults):
        faults = dict.fromkeys(("too_old", "no_venv", "no_pip"), 0) | faults
        python, log = program(tmp_path / "python3", FAKE_PYTHON.format(**faults)), tmp_path / "log"
        log.write_text("")
        env = {"PATH": os.environ["PATH"], "LOG": str(log), "PYTHON": python, **dict(env)}
        result = subprocess.run(["make", *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        return result, log.read_text()

    return run


@pytest.mark.parametrize(
    ("faults", "advice"), [({"too_old": 1}, "PYTHON=python3.11 parity"), ({"no_venv": 1, "no_pip": 1}, "python3-venv")]
)
def test_a_python_that_cannot_work_gets_advice_and_a_retry_succeeds(make, faults, advice):
    result, calls = make("parity", **faults)
    assert result.returncode and advice in result.stdout and "pip install" not in calls
    result, calls = make("parity")
    assert result.returncode == 0 and "-m venv" in calls and ".venv/bin/python grpo.py" in calls


@pytest.mark.parametrize("too_old", [0, 1])
def test_a_venv_is_made_again_only_if_its_python_is_too_old(make, tmp_path, too_old):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    program(tmp_path / ".venv/bin/python", FAKE_PYTHON.format(too_old=too_old, no_venv=0, no_pip=0))
    result, calls = make("demo")
    assert result.returncode == 0 and ("-m venv" in calls) == too_old


def test_on_colab_every_target_uses_the_python_that_is_there(make, tmp_path):
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    result, calls = make(*targets, env={"COLAB_RELEASE_TAG": "release"}, no_venv=1)
    assert result.returncode == 0 and not (tmp_path / ".venv").exists()
    assert "-m pip install torch\n" in calls and all(
        f"-m {x}" in calls for x in ("pytest", "mypy", "benchmark.learning")
    )
    assert not re.search("--quiet|--break-system-packages|--user|torchrun|distributed", result.stdout + calls)


def test_a_systems_refusal_of_pip_stands(make):
    result, calls = make("parity", "NO_VENV=1", no_pip=1)
    assert result.returncode and calls.count("pip install") == 1 and "grpo.py" not in calls


def test_make_parity_is_the_benchmarks_run_on_one_cpu_thread(make):
    printed = make("parity")[0].stdout.replace("\\\n", "")
    (line,) = re.findall(r"CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 \S+ grpo.py (.*)", printed)
    for flag in re.findall(r"--(?:reward|max-new-tokens|prompts-per-step|epochs|learning-rate) \S+", PARITY["grpo"][0]):
        assert flag in line


def test_the_documented_cure_keeps_torchrun_from_using_the_host_name(tmp_path):
    """The first run shows that torchrun uses the simulated name. It would hang if that name did not resolve."""
    (tmp_path / "show.py").write_text("import os\nprint('address', os.environ['MASTER_ADDR'])")
    pages = (ROOT / "README.md").read_text() + "".join(page.read_text() for page in ROOT.glob("docs/course/*.md"))
    (readme,) = re.findall(r"`torchrun (--local-addr \S+) grpo.py`", pages)
    (course,) = re.findall(r"^torchrun (.*) -m ", pages.partition("# 6. Several")[2], re.M)
    for options, name in ("", "localhost"), (readme, "my-mac.invalid"), (course, "my-mac.invalid"):
        result = fork(partial(name_this_machine, name), partial(as_torchrun, options.split(), [f"{tmp_path}/show.py"]))
        assert f"address {'127.0.0.1' if options else name}" in result.stdout, result.stderr


def name_this_machine(name):
    socket.getfqdn = lambda *_: name


@pytest.mark.slow
def test_the_notebook_runs_as_on_colab(tmp_path, monkeypatch):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "tests"))
    for words in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test":
        subprocess.run(["git", *words.split()], cwd=source, check=True, capture_output=True)
    notebook = nbformat.read(ROOT / "examples/course/part1.ipynb", as_version=4)
    notebook.cells[1].source = notebook.cells[1].source.replace('REPOSITORY = ""', f'REPOSITORY = "{source}"')
    monkeypatch.setenv("PYTHON", program(tmp_path / "python3", BRIEF_PYTHON.format(python=sys.executable)))
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    (tmp_path / "content").mkdir()
    nbclient.execute(notebook, cwd=tmp_path / "content", timeout=400)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "policy_loss is right" in printed and printed.count("samples 100000") == 4
    assert "Held-out completions after step 2" in printed and not (tmp_path / "content/plainrl/.venv").exists()
