"""Imports go one way, and the scripts stand alone."""

import ast
import dataclasses
import inspect
import re
import tomllib

import pytest
from support import ROOT, SCRIPTS

import common
import gpo
import grpo
import ppo
import rloo

# Each may import those after it. So nothing imports `fast`, which a script hands in, or `extras`, which parts.py loads.
ORDER = ["fast", "extras", "run", "task", "policy", "data", "rewards", "sampling", "chat", "models", "kernels"]
ORDER += ["parts", "flags", "console", "episodes", "ranks", "interrupts", "errors"]
PUBLIC = {"task", "policy", "console", "flags", "episodes", "ranks", "errors"}
SOURCES = sorted(set(ROOT.glob("common/**/*.py")) - {ROOT / "common/__init__.py"})


def imports(path):
    """Dotted names, down to the imported one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_go_one_way():
    assert {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in SOURCES} == set(ORDER)
    for path in SOURCES:
        place = ORDER.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for name in imports(path):
            assert name[0] not in (*SCRIPTS, "benchmark"), path
            assert name[0] != "common" or name[1] in ORDER[place:], (path, name)


def test_no_part_imports_another():
    for path in ROOT.glob("common/extras/**/*.py"):
        own = path.relative_to(ROOT).parts[2]
        assert {name[2] for name in imports(path) if name[:2] == ["common", "extras"]} <= {own, "turns"}, path
    assert tuple(common.parts.answers().TASKS) == common.parts.BUILT_IN_TASKS


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_the_documented_interface(script):
    page = (ROOT / "docs/forking.md").read_text().partition("## The interface")[2]
    for name in imports(ROOT / f"{script}.py"):
        assert name[0] not in SCRIPTS
        if name[0] == "common" and name[1] not in PUBLIC and name[1:] != ["fast", "path", "FastPath"]:
            assert len(name) == 2 and f"`{name[1]}`" in page and hasattr(common, name[1]), name


def test_only_patches_py_changes_a_stock_model():
    changes = r"\.__class__ = |\.forward = |AttentionInterface|register_autocast"
    found = [str(path.relative_to(ROOT / "common")) for path in SOURCES if re.search(changes, path.read_text())]
    assert found == ["fast/patches.py", "models/patches.py", "models/staging.py"]  # which restores the stock class


@pytest.mark.parametrize(
    ("names", "modules"),
    [
        (["wrap", "learning_rate", "fast_path", "due"], [grpo, rloo, ppo, gpo]),
        (["optimizer_step"], [grpo, rloo, gpo]),
        (["sample", "rollout", "varies", "minibatches", "make_run", "make_task", "make_settings"], [grpo, rloo, ppo]),
        (["group_rewards"], [grpo, rloo]),
        (["evaluate"], [rloo, ppo]),
    ],
)
def test_repeated_functions_have_the_same_source(names, modules):
    for name in names:
        assert len({inspect.getsource(getattr(module, name)) for module in modules}) == 1, name


@pytest.mark.parametrize(
    ("name", "starts"), [("update", ["logp, entropy =", "loss, stats ="]), ("optimizer_step", ['group["lr"] ='])]
)
def test_the_other_loops_differ_only_where_the_algorithms_do(name, starts):
    sources = [inspect.getsource(getattr(module, name)).splitlines() for module in (grpo, rloo, ppo)]
    differing = [lines[0].strip() for lines in zip(*sources, strict=True) if len(set(lines)) > 1]
    assert [line[: len(start)] for line, start in zip(differing, starts, strict=True)] == starts


def test_the_core_names_an_optional_folder_in_no_import_by_string_but_that_of_parts_py():
    naming = [path for path in SOURCES if re.search(r"[\"']common\.(fast|extras)", path.read_text())]
    assert [path.name for path in naming if "fast" not in path.parts] == ["parts.py"]


def test_a_script_declares_all_its_flags():
    assert all(module.Args.__bases__ == (object,) for module in (grpo, rloo, ppo, gpo))


def declared_flags(module):
    """Each flag's type, default and help, as they are written."""
    found = re.findall(r"^    (\w+): (.+?) = (.+?)  # (.+)$", inspect.getsource(module.Args), re.M)
    assert [name for name, *_ in found] == [flag.name for flag in dataclasses.fields(module.Args)]
    return {name: dict(zip(("type", "default", "help"), rest, strict=True)) for name, *rest in found}


def test_shared_flags_have_the_same_type_default_and_help():
    scripts, differing = [declared_flags(module) for module in (grpo, rloo, ppo, gpo)], {}
    for name in set().union(*scripts):
        for part in ("type", "default", "help"):
            if len({flags[name][part] for flags in scripts if name in flags}) > 1:
                differing.setdefault(name, []).append(part)
    own_defaults = dict.fromkeys(("steps", "kl_coef", "epochs", "warmup_steps"), ["default"])
    own_meanings = dict.fromkeys(("loss_type", "scale_rewards", "max_new_tokens"), ["type", "default", "help"])
    assert differing == own_defaults | own_meanings
    assert scripts[0]["max_new_tokens"] == scripts[1]["max_new_tokens"] == scripts[2]["max_new_tokens"]
    assert [*scripts[0]][:6] == ["model", "dataset", "reward", "output_dir", "steps", "learning_rate"]


def test_the_online_scripts_derive_their_defaults_alike():
    for name in ("__post_init__", "has_reward", "most_turns", "for_evaluation"):
        members = [vars(module.Args)[name] for module in (grpo, rloo, ppo)]
        assert len({inspect.getsource(getattr(member, "fget", member)) for member in members}) == 1, name


def test_the_installed_tools_need_nothing_that_stays_in_the_clone():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    installed = [ROOT / name for name in wheel["only-include"] if name.startswith("benchmark/")]
    for path in (*(path for path in installed if path.is_file()), *ROOT.glob("benchmark/lib/*.py")):
        for name in imports(path):
            assert name[0] != "examples" and (name[0] != "benchmark" or name[1] == "lib"), (path, name)
