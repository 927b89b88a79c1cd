"""The manual's learning tables come from the stored runs, and the tools that make them are right."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT

from benchmark import experiments, learning, learning_report, measure
from benchmark.measure import RESULTS
from benchmark.runs import read_jsonl, write_jsonl
from common.errors import UserError


@pytest.fixture
def results(tmp_path):
    shutil.copytree(RESULTS / "learning", tmp_path / "learning")
    return tmp_path


def test_the_stored_runs_are_not_made_again_and_give_the_manuals_tables(results, monkeypatch):
    monkeypatch.setattr(learning, "train", lambda *_: pytest.fail("a finished run was made again"))
    learning.main(learning.Args(results=results))
    page, tables = (ROOT / "docs/learning.md").read_text(), list(results.glob("*.md"))
    assert len(tables) == page.count("<!-- table:")
    for table in tables:
        assert f"<!-- table: {table.stem} -->\n{table.read_text()}<!-- end -->" in page
    assert {plot.name for plot in results.glob("*.png")} == {plot.name for plot in RESULTS.glob("*.png")}


def test_stale_runs_and_missing_data_are_refused_before_any_run(results, monkeypatch):
    monkeypatch.setattr(learning, "train", lambda *_: pytest.fail("a run started"))
    with pytest.raises(UserError, match="--solutions must name"):
        learning.main(learning.Args(results=results / "new"))
    monkeypatch.setitem(experiments.TEACHER, "steps", 3)
    with pytest.raises(UserError, match="teacher.json has grpo with other flags"):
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
    path = results / "learning/sentiment.json"
    stored = json.loads(path.read_text())
    stored["runs"]["untrained"]["samples"][0] = "\n```\n<!-- end -->"
    path.write_text(json.dumps(stored))
    learning_report.report(results)
    block = (results / "sentiment-samples.md").read_text()
    assert block.count("\n```") == 1 and "<!--" not in block


def test_three_seeds_hold_out_every_group_of_solutions(tmp_path):
    def row(i):
        writers = {name: {"solution": f"{name} {i}", "is_correct": name == "a" or i % 5 == 0} for name in "ab"}
        return {"question": f"question {i}", "ground_truth": "no solution"} | writers

    source, held_out = Path(write_jsonl(tmp_path / "solutions.jsonl", map(row, range(500)))), []
    for seed in range(3):
        experiments.write_data("solutions", tmp_path, seed, source)
        train, test = (read_jsonl(tmp_path / f"{part}.jsonl") for part in ("train", "test"))
        assert (len(train), len(test), len({group["prompt"] for group in train + test})) == (96, 80, 176)
        assert all(group["rewards"] == [True, False] for group in train + test)
        held_out += [group["prompt"] for group in test]
    assert len(set(held_out)) == 176
