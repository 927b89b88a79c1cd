"""Start runs, in this process or in real ones, and read what they wrote."""

import importlib
import json
import os
import socket
import subprocess
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from benchmark.measure import flags
from common.cli import check_flags

ROOT = Path(__file__).parent.parent
SCRIPTS = ["grpo", "rloo", "ppo", "gpo"]
ONLINE = SCRIPTS[:3]
ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def function(name):
    return f"{ROOT}/tests/functions.py:{name}"


def train(script, **values):
    """Run a script in this process. Returns its folder."""
    module = importlib.import_module(script)
    tuples = ("dataset", "eval_dataset", "reward", "reward_weights", "stop")
    values = {k: (tuple(v) if isinstance(v, list) else (v,)) if k in tuples else v for k, v in values.items()}
    args = module.Args(**values)
    check_flags(asdict(args))
    module.main(args)
    return Path(args.output_dir)


def torchrun(ranks, *options):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        *(options or ["--standalone"]),
    ]


def command(script, **values):
    return [str(ROOT / f"{script}.py"), *flags(**values)]


def execute(words, env=(), **options):
    return subprocess.run(words, env=ENV | dict(env), capture_output=True, text=True, timeout=400, **options)


def train_on_ranks(ranks, runs, folder):
    """Make several runs, each (script, flags), in one set of real processes."""
    plan = folder / f"plan{ranks}.json"
    plan.write_text(json.dumps(runs))
    result = execute([*torchrun(ranks), __file__, str(plan)])
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-6000:]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics(folder):
    """Without the figures that depend on the machine."""
    rows = read_jsonl(Path(folder, "metrics.jsonl"))
    return [{k: v for k, v in row.items() if not k.startswith(("time/", "memory/", "tokens_per"))} for row in rows]


def rollouts(folder, step=None):
    return [row for row in read_jsonl(Path(folder, "rollouts.jsonl")) if step in (None, row["step"])]


def tensors(folder, step):
    path = Path(folder, "checkpoints", f"step-{step:06d}")
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def weights(folder, step):
    return {key.split("/")[1]: value for key, value in tensors(folder, step).items() if key.startswith("weights/")}


def gradient(folder, step):
    """The gradient that a step applied, recovered from Adam's first moments before and after it."""
    before = tensors(folder, step - 1) if step > 1 else {}
    moments = {key: value for key, value in tensors(folder, step).items() if key.endswith("/exp_avg")}
    return {key.split("/")[1]: (value - 0.9 * before.get(key, 0)) / 0.1 for key, value in moments.items()}


def assert_same_gradient(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    size = torch.cat([value.flatten() for value in expected.values()]).norm()
    assert size > 1e-4
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= tolerance * (value.norm() + size / 20), name


def assert_same_run(actual, expected, step):
    assert metrics(actual) == metrics(expected)
    if Path(expected, "rollouts.jsonl").exists():
        assert rollouts(actual) == rollouts(expected)
    torch.testing.assert_close(tensors(actual, step), tensors(expected, step), rtol=0, atol=0)


if __name__ == "__main__":
    from common import ranks

    ranks.start()
    for script, values in json.loads(Path(sys.argv[1]).read_text()):
        print(script, values, file=sys.stderr)
        train(script, **values)
    torch.distributed.destroy_process_group()
