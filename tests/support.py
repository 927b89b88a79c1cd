"""Start runs, in this process or in real ones, and read what they wrote."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmark.lab import naive
from benchmark.lab.runs import gradient, metrics, rollouts, tensors, train
from benchmark.lib.command import flags
from common import Tokenizer
from common.fast.path import FastPath
from common.policy import Policy, Settings
from common.run.arguments import parse

ROOT = Path(__file__).parent.parent
SCRIPTS = ["grpo", "rloo", "ppo", "gpo"]
ONLINE = SCRIPTS[:3]
FAST = ["llama", "qwen2", "qwen3", "gpt2", "gemma2", "phi", "granite", "mixtral", "window"]
ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
DIGITS = f"{ROOT}/benchmark/lib/workloads.py:digits"


def function(name):
    return f"{ROOT}/tests/functions.py:{name}"


def edited(script, edits):
    """A script's text, with lines that begin with +, - or a space edited in. `@@` separates the places."""
    text = (ROOT / f"{script}.py").read_text()
    for place in filter(None, edits.split("@@\n")):
        old, new = ("".join(line[1:] for line in place.splitlines(True) if line[0] in signs) for signs in (" -", " +"))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def load_policy(folder, fast_path=True, **settings):
    return Policy(Tokenizer(folder), Settings(fast_path=FastPath() if fast_path else None, **settings))


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
        str(ranks),
    ]


def command(script, **values):
    return [str(ROOT / f"{script}.py"), *flags(**values)]


def train_from_words(script, **values):
    """Like `train`, but the flags are parsed as on a command line."""
    args = parse(importlib.import_module(script).Args, flags(**values))
    return train(script, **vars(args))


def execute(words, env=(), **options):
    return subprocess.run(words, env=ENV | dict(env), capture_output=True, text=True, timeout=400, **options)


def assert_same_gradient(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    size = torch.cat([value.flatten() for value in expected.values()]).norm()
    assert size > 1e-4
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= tolerance * (value.norm() + size / 20), name


def assert_naive_gradient(script, flags):
    assert_same_gradient(gradient(flags["output_dir"], 2), naive.second_gradient(script, flags))


def assert_same_run(actual, expected, step, but=()):
    """Bit for bit, but for the metrics whose names start with `but`."""
    ours, theirs = (
        [{name: x for name, x in row.items() if not name.startswith(but)} for row in metrics(folder)]
        for folder in (actual, expected)
    )
    assert ours == theirs
    if Path(expected, "rollouts.jsonl").exists():
        assert rollouts(actual) == rollouts(expected)
    torch.testing.assert_close(tensors(actual, step), tensors(expected, step), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
