"""The manual's learning tables come from the stored runs, and the tools that make them are right."""

import json
import shutil

import pytest
from support import ROOT

from benchmark import experiments, learning, learning_report
from benchmark.measure import RESULTS
from common.errors import UserError


@pytest.fixture
def results(tmp_path):
    shutil.copytree(RESULTS / "learning", tmp_path / "learning")
    return tmp_path


def test_the_stored_runs_are_not_made_again_and_give_the_manuals_tables(results, monkeypatch):
    monkeypatch.setattr(learning, "train", lambda *_: pytest.fail("a finished run was made again"))
    learning.main(learning.Args(results=results, seeds=1))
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
        learning.main(learning.Args(results=results, seeds=1))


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
