import gc
import importlib
import os
import sys
from functools import cache, partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
from PIL import Image

# The suite starts more ranks than most machines have GPUs, so only the processes of test_gpu.py get to see one.
if not os.environ.get("PLAINRL_ON_GPU"):
    gpus = ",".join(map(str, range(torch.cuda.device_count())))
    # xdist's workers inherit the empty list of devices, and must keep what their parent found.
    os.environ.setdefault("PLAINRL_GPUS", gpus and os.environ.get("CUDA_VISIBLE_DEVICES", gpus))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when transformers first imports it

from support import edited, function  # noqa: E402

from benchmark.gpu import rehearsal  # noqa: E402
from benchmark.lab.recipes import write_recipe  # noqa: E402
from benchmark.lib import tiny  # noqa: E402
from benchmark.lib.files import write_jsonl  # noqa: E402
from common.fast import attention  # noqa: E402
from common.kernels import logprobs  # noqa: E402
from common.kernels.trial import Trial  # noqa: E402

torch.set_num_threads(1)  # tiny models gain nothing from more
os.environ["OMP_NUM_THREADS"] = "1"  # and the processes that tests start must round the same
gc.set_threshold(100_000)  # or collections keep walking the millions of objects that torch and transformers hold

SLOW = ["test_ranks.py", "test_compile.py", "test_gpu.py", "test_families.py", "test_faults.py", "test_gradients.py"]
SLOW += [
    "test_forks.py",
    "test_real_models.py",
    "test_course.py",
    "test_check.py",
    "test_docs.py",
    "test_first_hour.py",
]


def pytest_collection_modifyitems(items):
    """Slow files first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: [*SLOW, item.path.name].index(item.path.name))


@pytest.fixture
def gpu(monkeypatch):
    """What benchmark.gpu.rehearse does to a new process."""
    pytest.importorskip("triton")
    monkeypatch.setattr(attention, "FLEX", Trial(attention.FLEX.fallback))
    logprobs.tile_functions.cache_clear()
    with rehearsal.stand_in():
        yield
    logprobs.tile_functions.cache_clear()


@pytest.fixture
def quick_gpu(gpu):
    """The same with torch's log-probabilities. Interpreting their kernels takes most of a rehearsed run's time."""
    with patch.object(logprobs, "tile_functions", lambda *_: (logprobs.tile_stats, logprobs.tile_gradient)):
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by its name in tiny.CONFIGS."""
    return cache(lambda name="llama", seed=0: tiny.build(name, tmp_path_factory.mktemp(name), seed))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Files of five rows that serve all four scripts: plain text, with pictures in some rows, and conversations."""
    folder = tmp_path_factory.mktemp("data")
    rows = [
        {
            "prompt": f"add {'1+' * (2 * i)}2=",
            "answer": str(i),
            "completions": ["12345", "no", "it is 7 or so", "ab 88", "1"][: 2 + i % 4],
            "rewards": [1.0, 0.0, 0.2, 0.4, 0.9][: 2 + i % 4] if i != 2 else [0.1] * 4,
        }
        for i in range(5)
    ]
    Image.effect_mandelbrot((12, 8), (-2, -1, 1, 1), 9).save(folder / "0.png")
    Image.linear_gradient("L").resize((8, 16)).save(folder / "1.png")
    images = [["0.png"], [], [], ["1.png", "0.png"], []]
    pictures = [row | {"images": files} for row, files in zip(rows, images, strict=True)]

    def talk(text):
        return [
            {"role": role, "content": part}
            for role, part in (("assistant", "ab"), ("user", "more"), ("assistant", text))
        ]

    talks = [row | {"completions": [talk(text) for text in row["completions"]]} for row in rows]
    return {
        name: write_jsonl(folder / f"{name}.jsonl", x)
        for name, x in (("text", rows), ("pictures", pictures), ("talks", talks))
    }


@pytest.fixture(scope="session")
def small(model, data, tmp_path_factory):
    """Flags for a two-step run on a tiny model, in a new folder, from which gradients can be read back."""
    root, numbers = tmp_path_factory.mktemp("runs"), count()

    def make(script, name="llama", turns=False, **more):
        kind = "pictures" if name in ("idefics3", "qwen2_vl") else "talks" if turns else "text"
        values = {"model": model(name), "dataset": data[kind], "output_dir": str(root / str(next(numbers)))}
        values |= {"steps": 2, "prompts_per_step": 5, "kl_coef": 0.3, "learning_rate": 3e-3, "max_grad_norm": 0.0}
        values |= {"save_every": 1, "keep_checkpoints": 9, "precision": "float32"}
        if script != "gpo":
            values |= {"reward": function("varied"), "group_size": 3, "max_new_tokens": 10, "temperature": 0.8}
            values |= {"save_rollouts": True, "epochs": 1} | (
                {"env": function("echo"), "max_turns": 3} if turns else {}
            )
        return values | more

    return make


@pytest.fixture(scope="session")
def light(small):
    """The same flags for a test that reads no earlier checkpoint."""
    return partial(small, save_every=0)


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Saves a script with some edits, and returns the name under which `train` finds it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(script, diff="", name="mine"):
        (tmp_path / f"{name}.py").write_text(edited(script, diff))
        importlib.invalidate_caches()
        sys.modules.pop(name, None)
        return name

    return make


@pytest.fixture
def recipe(fork, tmp_path):
    """The same for a recipe, in whose result one text may be replaced."""

    def make(title, old="", new="", name="mine"):
        path = tmp_path / f"{fork('grpo', name=name)}.py"
        write_recipe(title, path)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        return name

    return make
