"""The plot pools only seeds, gives each figure its step, and replaces no file of the user's."""

import csv
import json
import shutil
from functools import partial
from itertools import product

import numpy as np
import pytest
from processes import as_main, fork
from support import command

from benchmark import plot
from benchmark.lab.runs import metrics, train
from benchmark.lib.arms import read_arms
from benchmark.lib.charts import COLOURS, band
from benchmark.lib.curves import read_curves
from benchmark.lib.files import write_jsonl
from benchmark.lib.intervals import margin
from common.errors import UserError


def folder_with(path, rows, script="grpo", **flags):
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"script": script} | flags))
    (path / f"{script}.py").write_text(script)
    write_jsonl(path / "metrics.jsonl", rows)
    return path


def rewards(*values):
    return [{"step": step, "reward/mean": x, "time/step": 30} for step, x in enumerate(values, 1)]


def sorted_into(folders, *ignore):
    return {arm.label: [run.folder for run in arm.seeds.values()] for arm in read_arms(folders, ignore)[0]}


def report(tmp_path, folders, **options):
    plot.main(plot.Args(tuple(folders), ("reward/mean",), output=tmp_path / "runs.png", **options))
    return (tmp_path / "runs.md").read_text()


def test_runs_that_differ_only_in_their_seed_are_one_arm(light, tmp_path, capsys):
    options = [{"seed": 0}, {"seed": 1, "temperature": 0.8}, {"seed": 2, "temperature": 0.5}]
    folders = [train("rloo", **light("rloo", kl_coef=0.0, **more)) for more in options]
    assert sorted_into(folders) == {"rloo temperature=0.8": folders[:2], "rloo temperature=0.5": folders[2:]}
    assert sorted_into(folders, "temperature") == {"rloo": folders}
    (folders[1] / "rloo.py").write_text("edited")
    assert len(sorted_into([*folders, tmp_path])) == 3 and len(sorted_into(folders, "code")) == 2
    plot.main(plot.Args(tuple(folders), against="time", output=tmp_path / "new/runs.png"))
    assert (tmp_path / "new/runs.png").stat().st_size > 5000
    assert "No run has eval/reward/mean" in capsys.readouterr().out
    for bad, message in ({"folders": (tmp_path,)}, "not a run's"), ({"ignore": ("temprature",)}, "not temprature"):
        with pytest.raises(UserError, match=message):
            plot.main(plot.Args(**{"folders": tuple(folders), "output": tmp_path / "x.png"} | bad))


def test_an_edit_to_a_reward_its_helper_or_the_data_makes_another_arm(light, data, tmp_path):
    (tmp_path / "mine.py").write_text("import helper\ndef score(completions, **_): return [*map(len, completions)]\n")
    (tmp_path / "helper.py").write_text("x = 1\n")
    rows, held_out = (shutil.copy(data["text"], tmp_path / name) for name in ("rows.jsonl", "test.jsonl"))
    options = {"reward": f"{tmp_path}/mine.py:score", "dataset": str(rows), "eval_dataset": str(held_out), "steps": 1}
    folders = [train("grpo", **light("grpo", **options, seed=seed)) for seed in (0, 1)]
    for seed, name in enumerate(("mine.py", "helper.py", "rows.jsonl", "test.jsonl"), 2):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("add", "sum") + "\n")
        folders.append(train("grpo", **light("grpo", **options, seed=seed)))
    assert [*sorted_into(folders).values()] == [folders[:2], *([folder] for folder in folders[2:])]


def test_seeds_stay_one_arm_across_midnight_and_after_a_false_start(light):
    first, flags = train("grpo", **light("grpo")), light("grpo", seed=1, resume=True)
    second = train("grpo", **flags | {"learning_rate": 9.0})
    for name in "checkpoints", "model":
        shutil.rmtree(second / name)
    train("grpo", **flags)
    config = json.loads((second / "config.json").read_text())
    config["fingerprints"]["dataset"] = "the same rows, with another date in the template"
    (second / "config.json").write_text(json.dumps(config))
    assert sorted_into([first, second]) == {"grpo": [first, second]}


def test_a_flag_that_changed_on_a_resume_makes_another_arm_but_more_steps_do_not(light):
    def resumed(seed, **first):
        flags = light("grpo", seed=seed, resume=True)
        train("grpo", **flags | {"steps": 1} | first)
        return train("grpo", **flags)

    folders = [train("grpo", **light("grpo")), resumed(1, save_every=7), resumed(2, learning_rate=0.1)]
    assert sorted_into(folders) == {"grpo": folders[:2], "grpo learning_rate until step 1=0.1": folders[2:]}
    assert len(sorted_into(folders, "learning_rate")) == 1


def test_a_fork_that_imports_its_parent_bears_its_own_name_and_its_older_runs_resume(light, tmp_path):
    text = "import grpo\nfrom common import launch\nplain = grpo.group_advantages\n"
    (tmp_path / "negated.py").write_text(
        text + "grpo.group_advantages = lambda *x: -plain(*x)\nlaunch(grpo.main, grpo.Args)"
    )

    def launch(**flags):
        return fork(partial(as_main, [f"{tmp_path}/negated.py", *command("grpo", **flags)[1:]]))

    flags, parents = light("grpo", seed=1), light("grpo")
    assert launch(**flags).returncode == 0
    parent, own = train("grpo", **parents), tmp_path / flags["output_dir"]
    assert sorted_into([parent, own]) == {"grpo": [parent], "negated": [own]}
    assert (own / "negated.py").read_text().startswith(text) and len([*own.glob("code/grpo-*.py")]) == 1
    assert "the script was grpo" in launch(**parents | {"steps": 3, "resume": True}).stderr
    config = json.loads((parent / "config.json").read_text())
    del config["versions"]["common"]  # as an earlier release recorded the fork's run
    (parent / "config.json").write_text(json.dumps(config))
    assert launch(**parents | {"steps": 3, "resume": True}).returncode == 0 and len(metrics(parent)) == 3


def test_the_legend_names_what_differs_between_two_scripts(tmp_path):
    first = folder_with(tmp_path / "a", [], temperature=1, steps=9, kl_coef=0, clip_low=0.2)
    second = folder_with(tmp_path / "b", [], "rloo", temperature=1, steps=5, kl_coef=0.1)
    assert list(sorted_into([first, second])) == ["grpo kl_coef=0 steps=9", "rloo kl_coef=0.1 steps=5"]


def test_the_tables_have_students_interval_at_the_steps_that_all_seeds_reached(tmp_path):
    curves = [rewards(0.1, 0.4), rewards(0.1, 0.5), rewards(0.1, 0.6, 0.9)]
    folders = [folder_with(tmp_path / str(seed), x, seed=seed, prompt="a|`b\n$x_$") for seed, x in enumerate(curves)]
    other = folder_with(tmp_path / "other", rewards(0.2, None), prompt="c")
    # 4.303 * 0.1 / sqrt(3) = 0.248
    assert report(tmp_path, [*folders, other]).splitlines()[2:4] == [
        "| `grpo prompt=a\\|'b $x_$` | 3 | 1 to 2 | 0.100 ± 0.000 | 0.500 ± 0.248 | 0.400, 0.500, 0.600"
        " | 0.300 ± 0.124 |",
        "| `grpo prompt=c` | 1 | 1 to 1 | 0.200 | 0.200 | 0.200 | 0.200 |",
    ]
    _, _, last, single = csv.reader((tmp_path / "runs.csv").open())
    assert [*map(float, last[3:])] == pytest.approx([2, 1.0, 0.5, 0.2516, 0.7484], abs=1e-4)
    assert single[-2:] == ["", ""]


def test_differences_are_paired_by_seed(tmp_path):
    arms = {
        "grpo": {0: 0.1, 1: 0.5, 2: 0.9, 3: 0.0},
        "mine": {2: 1.02, 1: 0.61, 0: 0.2},
        "few": {0: 0.9, 1: 0.9, 7: 0.9},
    }
    folders = [
        folder_with(tmp_path / f"{x}{seed}", rewards(arms[x][seed]), x, seed=seed) for x in arms for seed in arms[x]
    ]
    assert report(tmp_path, folders).splitlines()[-2:] == [
        "| `mine` | 3 | +0.110 (+0.085 to +0.135) at step 1 |",  # 4.303 * 0.01 / sqrt(3)
        "| `few` | 2 | too few seeds to tell |",
    ]
    for name in "mine", str(tmp_path / "mine1"):
        assert "| `grpo` | 3 | -0.110 (-0.135 to -0.085) at step 1 |" in report(tmp_path, folders, baseline=name)


def test_a_seed_counts_once_and_an_unfinished_run_is_named(tmp_path):
    ends = {"a": (0, 0.9, 0.9), "again": (0, 0.9, 0.9), "crashed": (1, 0.1)}
    folders = [folder_with(tmp_path / name, rewards(*x), seed=seed, steps=2) for name, (seed, *x) in ends.items()]
    with (tmp_path / "crashed/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "rew')
    (tmp_path / "latest").symlink_to("a")
    text = report(tmp_path, [tmp_path / "latest", *folders])
    assert "| `grpo` | 1 | 1 to 2 | 0.900 | 0.900 |" in text and text.count(f"repeats seed 0 of {tmp_path}/a.") == 2
    assert "crashed is unfinished. It stopped at step 1 of 2" in text


@pytest.mark.parametrize("name", ["runs.csv", "runs.md", "runs.png"])
def test_only_its_own_files_are_replaced(tmp_path, name):
    folders = [folder_with(tmp_path / "a", rewards(0.5))]
    for _ in "a file of the user's", "an edit of its own file":
        (tmp_path / name).write_text("mine")
        with pytest.raises(UserError, match=f"{name} exists"):
            report(tmp_path, folders)
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
        assert report(tmp_path, folders) == report(tmp_path, folders)


def test_the_interval_covers_the_true_mean_19_times_in_20():
    samples = np.random.default_rng(0).normal(size=(3, 20_000))
    assert (abs(samples.mean(axis=0)) < margin(samples)).mean() == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize(("last", "expected"), [(1, [(0, 0.5), (1, 0.6)]), (2, [(2, 9)])])
def test_a_separate_evaluation_replaces_the_runs_own_unless_that_is_newer(tmp_path, last, expected):
    folder = folder_with(tmp_path / "run", [{"step": last, "eval/reward/mean": 9, "entropy": 2}])
    write_jsonl(
        folder / "evaluation.jsonl", [{"step": 0, "eval/reward/mean": 0.5}, {"step": 1, "eval/reward/mean": 0.6}]
    )
    curves = read_curves(folder)
    assert (curves["eval/reward/mean"], curves["entropy"]) == (expected, [(last, 2)])


def test_labels_are_short_or_the_users_and_the_baseline_may_be_a_script(tmp_path):
    folders = [folder_with(tmp_path / "a", rewards(2.0), "fork")]
    folders += [folder_with(tmp_path / x, rewards(2.04), prompt=x * 200) for x in "bc"]
    text = report(tmp_path, folders, baseline="grpo")
    assert "| `grpo … 2` | 1 | 1 to 1 | 2.04 |" in text and "| 2.00 |" in text and "minus `grpo … 2`" in text
    assert f"`grpo … 3 is grpo prompt={'c' * 200}`" in text and "± is half of Student's 95% interval" in text
    assert "minus `C`" in report(tmp_path, folders, labels=("A", "B", "C"), baseline="C")
    with pytest.raises(UserError, match="needs 3 different names"):
        report(tmp_path, folders, labels=("A", "A", "C"))


def test_the_labels_of_a_grid_keep_every_flag(tmp_path):
    settings = product((0.2, 0.28), (0.0, 0.04), (1e-5, 3e-5))
    folders = [
        folder_with(tmp_path / str(n), rewards(1), clip_high=clip, kl_coef=kl, learning_rate=rate)
        for n, (clip, kl, rate) in enumerate(settings)
    ]
    assert plot.short_labels(read_arms(folders)[0])[-1] == "grpo ch=0.28 kc=0.04 lr=3e-05"


def test_a_small_metric_keeps_its_digits(tmp_path):
    folders = [folder_with(tmp_path / f"{n}-{s}", rewards(n * 4e-5), seed=s, beta=n) for n in (1, 2) for s in range(3)]
    text = report(tmp_path, folders)
    assert "| 0.0000400 ± 0.0000000 |" in text and "| +0.0000400 (" in text


def test_twelve_arms_each_have_their_own_look_and_thirteen_are_refused(tmp_path):
    folders = [folder_with(tmp_path / str(n), rewards(0, n), "mine" if n else "ppo", beta=n) for n in range(13)]
    for some in folders[:12], folders[1:]:
        lines = plot.lines_of(read_arms(some)[0], "abcdefghijkl")
        assert len({(line.colour, line.style) for line in lines}) == 12
        assert (lines[0].colour == COLOURS["ppo"]) == (folders[0] in some)
    with pytest.raises(UserError, match="13 arms"):
        report(tmp_path, folders)


def test_a_curve_of_two_rewards_or_data_sets_is_named_also_for_one_run(light, data, tmp_path):
    (tmp_path / "mine.py").write_text("def score(completions, **_): return [*map(len, completions)]\n")
    flags = light("grpo", resume=True, reward=f"{tmp_path}/mine.py:score")
    assert "mix two" not in report(tmp_path, [train("grpo", **flags | {"steps": 1})])
    (tmp_path / "mine.py").write_text("def score(completions, **_): return [-len(x) for x in completions]\n")
    assert "mix two rewards: it changed after step 1" in report(tmp_path, [train("grpo", **flags)])
    run = train("grpo", **flags | {"steps": 3, "eval_dataset": data["text"]})
    assert "mix two data sets: it changed after step 2" in report(tmp_path, [run])
    pooled = [folder_with(tmp_path / x, rewards(1), seed=seed, dataset=[x]) for seed, x in enumerate("ab")]
    assert "mix two data sets: its seeds differ" in report(tmp_path, pooled, ignore=("dataset",))
    both = folder_with(tmp_path / "both", rewards(1), eval_dataset=["a", "b"])
    assert "mix several held-out sets" in report(tmp_path, [both])


def test_a_pdf_has_truetype_fonts(tmp_path):
    plot.main(plot.Args((folder_with(tmp_path / "a", rewards(0, 1)),), output=tmp_path / "runs.pdf"))
    pdf = (tmp_path / "runs.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_a_band_stays_in_the_range_of_a_share_and_is_otherwise_whole():
    values = np.array([[0.0, 1.0]] * 4 + [[0.5, 0.5]])
    low, high = band(values, logarithmic=False)
    assert (low[0], high[1]) == (0, 1)
    low, high = band(values - 0.25, logarithmic=False)
    assert high - low == pytest.approx(2 * margin(values))
