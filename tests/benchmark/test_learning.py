"""The manual's learning tables come from the stored runs, and the tools that make them are right."""

import json
import random
import shutil

import pytest
from support import ROOT

from benchmark import experiments, learning, learning_report, measure, parity, plot
from benchmark.measure import RESULTS
from benchmark.runs import train
from common.errors import UserError
from examples import parity as example


@pytest.fixture
def results(tmp_path):
    shutil.copytree(RESULTS / "learning", tmp_path / "learning")
    return tmp_path


def test_the_stored_runs_are_not_made_again_and_give_the_manuals_tables(results, monkeypatch):
    monkeypatch.setattr(learning, "train", lambda *_: pytest.fail("a finished run was made again"))
    learning.main(learning.Args(("defaults:grpo",), results=results))
    monkeypatch.setattr(parity, "train", learning.train)
    parity.main(parity.Args(results=results), results)
    page = (ROOT / "docs/benchmarks.md").read_text()
    for name in ("parity", "defaults"):
        assert f"<!-- table: {name} -->\n{(results / f'{name}.md').read_text()}<!-- end -->" in page
    assert {plot.name for plot in results.glob("*.png")} == {plot.name for plot in RESULTS.glob("*.png")}


def test_stale_runs_are_refused_before_any_run(results, monkeypatch):
    monkeypatch.setattr(learning, "train", lambda *_: pytest.fail("a run started"))
    monkeypatch.setitem(experiments.EXPERIMENTS["defaults"]["grpo"].settings, "steps", 3)
    with pytest.raises(UserError, match="defaults.json has grpo with other flags"):
        learning.main(learning.Args(results=results))


def test_only_untimed_results_take_runs_from_another_machine(tmp_path, monkeypatch):
    path = tmp_path / "runs.json"
    measure.Results(path).get("first", lambda: {"score": 1})
    monkeypatch.setattr(measure, "machine", lambda: {"cpu": "another"})
    with pytest.raises(SystemExit, match="another machine"):
        measure.Results(path).get("second", lambda: {"score": 2})
    measure.Results(path, timed=False).get("second", lambda: {"score": 2})
    assert measure.Results(path).data["runs"] == {
        "first": {"score": 1},
        "second": {"score": 2, "machine": {"cpu": "another"}},
    }


def test_the_time_to_the_goal_is_interpolated():
    def time(*scores):
        curves = {"eval/reward/mean": list(zip((0, 2, 4), scores, strict=True))}
        curves["time/step"] = list(enumerate((60, 60, 120, 120), 1))
        return learning_report.time_to_goal([{"curves": curves}])

    assert time(0, 0.2, 0.4) == "3.0"
    assert time(0, 0.5, 0.1) == "1.0"
    assert time(0.3, 0.5, 0.1) == "0.0"
    assert time(0, 0.1, 0.2) == "not reached"


def test_a_models_words_stay_inside_the_block_of_samples(results):
    text = {"perplexity": 9.0, "distinct_pairs": 1.0, "samples": ["\n```\n<!-- end -->"] * 2}
    curves = dict.fromkeys(("eval/reward/mean", "eval/kl", "eval/length/mean"), [[0, 0.5], [6, 0.9]])
    runs = {"untrained": text, "grpo 0": text | {"curves": curves}}
    (results / "learning/sentiment.json").write_text(json.dumps({"machine": {}, "runs": runs}))
    learning_report.report(results)
    block = (results / "sentiment-samples.md").read_text()
    assert block.count("\n```") == 1 and "<!--" not in block


def test_runs_that_differ_only_in_their_seed_are_one_line_of_a_plot(small, tmp_path, monkeypatch, capsys):
    options = [{"seed": 0}, {"seed": 1, "temperature": 0.8}, {"temperature": 0.5}]
    folders = tuple(train("rloo", **small("rloo", kl_coef=0.0, **more)) for more in options)
    assert plot.experiments(folders) == {"rloo temperature=0.8": [*folders[:2]], "rloo temperature=0.5": [folders[2]]}
    (folders[1] / "rloo.py").write_text("edited")
    assert len(plot.experiments([*folders, tmp_path])) == 3
    plot.main(plot.Args(folders, output=tmp_path / "new/runs.png"))
    assert (
        tmp_path / "new/runs.png"
    ).stat().st_size > 5000 and "No run has eval/reward/mean" in capsys.readouterr().out
    with pytest.raises(UserError, match="not a run's folder"):
        plot.main(plot.Args((tmp_path,)))


def test_the_legend_names_what_differs_between_two_scripts(tmp_path):
    runs = {"grpo": '"steps": 9, "kl_coef": 0, "clip_low": 0.2', "rloo": '"steps": 5, "kl_coef": 0.1'}
    for script, flags in runs.items():
        (folder := tmp_path / script).mkdir()
        (folder / "config.json").write_text(f'{{"script": "{script}", "temperature": 1, {flags}}}')
        (folder / f"{script}.py").write_text(script)
        (folder / "metrics.jsonl").touch()
    labels = plot.experiments([tmp_path / script for script in runs])
    assert list(labels) == ["grpo kl_coef=0 steps=9", "rloo kl_coef=0.1 steps=5"]


def test_parity_is_right_and_its_held_out_inputs_are_never_shown():
    held_out = {example.row(number)["prompt"] for number in example.HELD_OUT}
    assert len(held_out) == 256 and not set(example.HELD_OUT) & set(example.SEEN)
    random.seed(0)
    shown = [
        (prompt, reply.removesuffix("<end>")) for (prompt, _), (reply, _) in (example.example() for _ in range(999))
    ]
    assert all(
        reply.endswith("odd" if prompt.count("1") % 2 else "even") and prompt not in held_out for prompt, reply in shown
    )
    assert 200 < sum(len(reply) > 15 for _, reply in shown) < 300
