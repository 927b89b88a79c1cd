"""The course's commands and solutions work as its pages give them, and its checkers name what is wrong."""

import dataclasses
import re
import shlex
import shutil
from functools import partial

import pytest
import tyro
from processes import as_main, fork
from support import ROOT

import grpo
from benchmark import course
from benchmark.claims import optimum
from benchmark.lib.files import STORED
from examples import minimal_grpo
from examples.course import check
from examples.course.mistakes import EXERCISES
from examples.course.reward import small

TEXT = course.course_text()


@pytest.mark.slow
def test_every_command_runs_briefly_and_gives_the_figures_that_the_results_name(tmp_path):
    brief = re.sub(r"--(steps|epochs|repeats) \d+", r"--\1 2", TEXT)
    brief = brief.replace("torchrun --standalone", "torchrun --start-method fork --standalone")
    brief = brief.replace("-m examples.course.check_ranks", "--run-path examples/course/check_ranks.py")
    figures = course.do_course(brief, tmp_path / "course", seed=0)
    assert {title: [*found] for title, found in figures.items()} == course.OUTCOMES


def test_the_outcomes_held_on_every_stored_seed_and_one_that_fails_is_named(monkeypatch):
    course.main(course.Args(results=STORED, reprint=True))
    monkeypatch.setattr(course, "holds", lambda outcome, _: "`wrong` ends above" not in outcome)
    with pytest.raises(SystemExit, match=r"did not always hold:\nExercise 7, A: .*$"):
        course.main(course.Args(results=STORED, reprint=True))
    monkeypatch.undo()
    assert course.holds("A: `kl` ends below 0.5 times B's", 0.4) and not course.holds("A: `kl` peaks above 1", 0.4)


def test_solutions_and_results_are_folded_away():
    unfolded = re.sub(r"<details>.*?</details>", "", TEXT, flags=re.S)
    assert "```diff" not in unfolded and "# runs/course/mine.py" not in unfolded
    assert all("<details>" in section for section in course.sections(TEXT) if course.title(section) in course.OUTCOMES)


def first_fault(name, function):
    return next(filter(None, (check.fault(name, function, case) for case in EXERCISES[name].cases)), None)


@pytest.mark.parametrize("name", EXERCISES)
def test_the_checker_names_each_mistake(name):
    right = EXERCISES[name].right
    assert first_fault(name, right) is None
    wrong = EXERCISES[name].mistakes | {
        "The sign is wrong.": lambda *x: -right(*x),
        "Its values are wrong.": lambda *x: right(*x) + 0.01,
        "Its result has the shape": lambda *x: right(*x)[None],
        "It returns NoneType": lambda *x: None,
        "It changes its input.": lambda *x: (right(*x), x[0].data.zero_())[0],
    }
    if name.endswith("loss"):
        wrong["Its values are right, but its gradient is not."] = lambda *x: right(*x).detach()
    for hint, function in wrong.items():
        assert first_fault(name, function).startswith(hint)
    with pytest.raises(SystemExit, match="not written yet"):
        check.main(ROOT / "examples/course/exercises.py", name)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("random.seed(args.seed * ranks + rank)", "random.seed(args.seed)", "the same prompts"),
        ("manual_seed(args.seed * ranks + rank)", "manual_seed(args.seed)", "the same random numbers"),
        ("log_probs(model, prompts", "log_probs(policy, prompts", "gradients differ"),
    ],
)
def test_the_check_of_the_ranks_names_each_mistake(tmp_path, right, wrong, message):
    mine = shutil.copy(ROOT / "examples/minimal_grpo.py", tmp_path / "mine.py")
    course.edit_files(
        re.search(r"```diff\n--- a/\S+my_ddp.*?```", TEXT, re.S)[0].replace("runs/course/my_ddp.py", str(mine))
    )
    mine.write_text(mine.read_text().replace(right, wrong))
    optimum.TOY.write(tmp_path, seed=0)
    flags = f"--model {tmp_path} --dataset {tmp_path}/train.jsonl --steps 1 --max-new-tokens 4".split()
    words = [f"{ROOT}/examples/course/check_ranks.py", f"{tmp_path}/mine.py", *flags]
    result = fork(partial(as_main, words), ranks=2)
    assert result.returncode and message in result.stderr


def test_the_bridge_has_the_small_scripts_settings_and_reward():
    lines = [shlex.split(line, comments=True) for line in course.commands(TEXT) if "runs/course/parity " in line]
    own = next(words[2:] for words in lines if words[1] == "examples/minimal_grpo.py")
    (bridge,) = (words[2:] for words in lines if "runs/course/full" in words)
    expected, full = dataclasses.asdict(tyro.cli(minimal_grpo.Args, args=own)), tyro.cli(grpo.Args, args=bridge)
    expected["dataset"] = (str(expected["dataset"]),)
    assert {name: getattr(full, name) for name in expected} == expected
    assert full.reward == ("examples/course/reward.py:small",)
    assert small(["0110odd", "0110odd", "even", "7"], ["odd", "odd", "odd", 7], [True, False, True, True]) == [
        1,
        0,
        0,
        1,
    ]
