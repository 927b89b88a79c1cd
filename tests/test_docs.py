"""The manual's flags, links and commands work, and so does an installed copy."""

import dataclasses
import doctest
import importlib
import json
import re
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch
import tyro
from processes import as_main, fork
from support import ROOT, SCRIPTS, command, execute, torchrun
from torch.distributed.run import get_args_parser

from benchmark import check, sweep
from benchmark.lab.recipes import RECIPES
from benchmark.lab.runs import metrics, train
from benchmark.lib.command import flags as as_flags
from benchmark.lib.files import write_jsonl

PAGES = {
    path: path.read_text()
    for path in (
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
        ROOT / "benchmark/README.md",
        ROOT / "benchmark/results/README.md",
        *sorted(ROOT.glob("docs/**/*.md")),
    )
}


def commands(text):
    """Each torchrun line's script and flags, with the page's shell arrays written out."""
    text = text.replace("\\\n", "")
    arrays = dict(re.findall(r"^(\w+)=\(([^)]*)\)", text, re.M))
    for script, line in re.findall(r"^torchrun.* (grpo|rloo|ppo|gpo)\.py(.*)$", text, re.M):
        yield script, shlex.split(re.sub(r'"\$\{(\w+)\[@\]\}"', lambda use: arrays[use[1]], line), comments=True)


COMMANDS = [found for text in PAGES.values() for found in commands(text)]


def test_every_flag_in_the_docs_exists():
    modules = [
        *SCRIPTS,
        *("examples.minimal_grpo", "examples.minimal_ppo", "examples.course.gradient"),
        *("benchmark.claims.__main__", "benchmark.claims.shared.measure", "benchmark.course"),
        *(
            f"benchmark.{x}"
            for x in ("speed", "evaluate", "size", "plot", "view", "logprobs", "learning", "gym", "gpu.__main__")
        ),
    ]
    fields = [field for name in modules for field in dataclasses.fields(importlib.import_module(name).Args)]
    switches = [field for field in fields if isinstance(field.default, bool)]
    known = {f"--{field.name}" for field in fields} | {f"--no-{field.name}" for field in switches}
    known = {flag.replace("_", "-") for flag in known} | set(re.findall(r"--[\w-]+", get_args_parser().format_help()))
    known |= set(re.findall(r"--[\w-]+", check.PARSER.format_help() + sweep.PARSER.format_help()))
    forks = PAGES[ROOT / "docs/forking.md"] + "".join(path.read_text() for path in RECIPES.values())
    known |= {f"--{name}".replace("_", "-") for name in re.findall(r"^\+    (\w+): ", forks, re.M)}
    known.add("--shutdown-timeout")  # which torchrun 2.11 lacks, as the page says
    known |= {"--script", "--pass-positions"}  # the TRL peer's
    for path, text in PAGES.items():
        text = re.sub(r"#SBATCH.*|scancel \S+", "", text)  # Slurm's
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text)) <= known, path


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            assert (path.parent / target).exists(), (path, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text(), re.M)
                assert anchor in [re.sub("[.,`'?]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("script", "words"), COMMANDS, ids=lambda value: str(value)[:40])
def test_commands_parse_and_those_on_the_examples_run(model, tmp_path, monkeypatch, script, words):
    module = importlib.import_module(script)
    args = tyro.cli(module.Args, args=words)
    if any(word.startswith("examples/") for word in words) and "runs/box" not in words:  # which has its own test
        monkeypatch.chdir(ROOT)
        module.main(dataclasses.replace(args, model=model(), steps=1, eval_prompts=4, output_dir=str(tmp_path)))
        rewards = {f"reward/{spec.split(':')[-1]}/mean" for spec in getattr(args, "reward", ())}
        assert {"loss", *rewards} <= metrics(tmp_path)[-1].keys()


@pytest.mark.parametrize(("script", "words"), list(commands(PAGES[ROOT / "docs/gsm8k.md"]))[:2], ids=["grpo", "ppo"])
def test_the_gsm8k_recipe_logs_both_accuracies(model, tmp_path, script, words):
    module = importlib.import_module(script)
    data = (write_jsonl(tmp_path / "rows.jsonl", [{"question": "1+2?", "answer": "1+2=3\n#### 3"}]),)
    small = dict(model=model(), dataset=data, eval_dataset=data, steps=1, prompts_per_step=4, max_new_tokens=4)
    module.main(dataclasses.replace(tyro.cli(module.Args, args=words), **small, output_dir=str(tmp_path / "run")))
    assert {"eval/reward/strict_answer/mean", "eval/reward/answer/mean"} <= metrics(tmp_path / "run")[-1].keys()


def test_the_picture_task_trains(light, tmp_path):
    assert fork(partial(as_main, [f"{ROOT}/examples/pictures.py", str(tmp_path)])).returncode == 0
    folder = train("grpo", **light("grpo", "idefics3", dataset=str(tmp_path / "test.jsonl"), steps=1))
    assert metrics(folder)[0]["grad_norm"] > 0


def test_the_walk_through_a_step_shows_what_the_code_gives(monkeypatch):
    monkeypatch.chdir(ROOT)
    try:
        result = doctest.testfile(str(ROOT / "docs/step.md"), module_relative=False, optionflags=doctest.ELLIPSIS)
    finally:
        torch.set_printoptions(profile="default")
    assert result.failed == 0 < result.attempted


TOOLS = """
import importlib.util, json, runpy, sys
sys.modules.update(dict.fromkeys(["trl", "matplotlib", "scipy"]))
for tool, *words in json.loads(sys.argv[1]):
    print(f"[{importlib.util.find_spec(f'benchmark.{tool}').origin.split('/')[-3]} {tool}]")
    sys.argv = [tool, *words]
    try:
        runpy.run_module(f"benchmark.{tool}", run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        print(stop.code)
"""


@pytest.mark.slow
def test_a_wheel_runs_from_another_folder(light, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    built = execute([sys.executable, "-m", "pip", "install", *options, source])
    assert built.returncode == 0, built.stderr
    assert all((tmp_path / "site" / f"{script}.py").exists() for script in SCRIPTS)
    installed, own = (
        {path.relative_to(root) for path in root.glob("common/**/*.*") if path.suffix != ".pyc"}
        for root in (tmp_path / "site", ROOT)
    )
    assert installed == own
    tools = {"__init__", "check", "evaluate", "plot", "sweep", "trl_peer", "view", "lib"}
    assert {path.stem for path in tmp_path.glob("site/benchmark/*")} - {"__pycache__"} == tools
    installed_only = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONSAFEPATH": "1"}
    flags = light("grpo", steps=1)
    del flags["output_dir"]
    (tmp_path / "common.py").write_text(
        "raise SystemExit('the wrong common')"
    )  # which docs/forking.md says how to avoid
    result = execute(
        [*torchrun(1), "-m", "grpo", *command("grpo", **flags)[1:]],
        installed_only,
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    (folder,) = tmp_path.glob("runs/grpo-*")
    assert f"the model is in runs/{folder.name}/model" in result.stdout

    # The tools need neither TRL nor, except for `plot`, an extra. Nor does the user's own `benchmark` hide them.
    (tmp_path / "benchmark.py").write_text("raise SystemExit('the wrong benchmark')")
    tools = [
        ["view", str(folder)],
        ["evaluate", "--output-dir", str(folder), *as_flags(reward=flags["reward"], eval_dataset=flags["dataset"])],
    ]
    tools += [["check", "grpo.py", "--nonsense"], ["sweep", "grpo.py", "--nonsense"], ["plot", str(folder)]]
    result = execute([sys.executable, "-c", TOOLS, json.dumps(tools)], installed_only, cwd=tmp_path)
    assert result.stdout.count("[site ") == 5, result.stdout + result.stderr
    assert (folder / "view.html").exists() and (folder / "evaluation.jsonl").exists()
    assert result.stderr.count("grpo.py does not start with these flags") == 2 and "`plot` extra" in result.stdout
