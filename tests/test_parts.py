"""A plain run imports no optional part, and is the same without it. A run that asks for one says what is missing."""

import runpy
import shutil
import sys
from functools import partial

import pytest
from processes import fork, import_from
from support import ROOT, assert_same_run, command, function

from benchmark.lab.runs import train
from benchmark.lib.files import write_jsonl

SHAREGPT = [{"conversations": [{"from": "human", "value": "1+1?"}]}]


def asking_for(part, light, folder):
    """Each script and flags that need the part."""
    (folder / "rows.csv").write_text("question\n1+1?\n")
    shaped = write_jsonl(folder / "shaped.jsonl", SHAREGPT)
    solved = write_jsonl(folder / "solved.jsonl", [{"prompt": "1+1?", "answer": "1+1=2\n#### 2"}])
    changes = {
        "agents": [{"env": function("echo")}],
        "answers": [{"reward": "answer"}, {"dataset": "arithmetic"}, {"dataset": solved}],
        "formats": [{"dataset": str(folder / "rows.csv")}, {"dataset": shaped}],
    }
    if part == "offline":
        return [command("gpo", **light("gpo"))]
    return [command("grpo", **light("grpo", **change)) for change in changes[part]]


def each_fails(commands):
    for words in commands:
        with pytest.raises((SystemExit, Exception)) as stop:  # gpo.py fails as it imports
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
        print(stop.value, file=sys.stderr)


def nothing_optional_is_imported():
    assert not [name for name in sys.modules if name.startswith("common.extras")]


@pytest.fixture(scope="module")
def expected(light):
    return train("grpo", **light("grpo"))


@pytest.mark.parametrize("part", ["agents", "answers", "formats", "offline"])
def test_a_part_can_be_deleted(light, expected, tmp_path, part):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    shutil.rmtree(tmp_path / "common/extras" / part)
    flags, asking = light("grpo"), asking_for(part, light, tmp_path)
    plain = partial(train, "grpo", **flags)
    result = fork(partial(import_from, tmp_path), plain, nothing_optional_is_imported, partial(each_fails, asking))
    assert result.returncode == 0, result.stderr[-3000:]
    assert_same_run(flags["output_dir"], expected, step=2)
    assert result.stderr.count(f"This run needs common/extras/{part}, which is missing") == len(asking)
