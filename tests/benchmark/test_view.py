"""What a run keeps for the viewer and shows in the terminal, and the page in a real browser."""

import json
import shutil
import statistics

import pytest
from playwright.sync_api import sync_playwright
from support import ROOT, SCRIPTS, function

from benchmark import view
from benchmark.lab.runs import rollouts, train
from benchmark.lib.files import read_jsonl, write_jsonl
from common.errors import UserError

HOSTILE = "</script><!--<script><img src=x onerror=\"document.title='ran'\">/* js */ &amp; \x1b[2J \u202e \ud800"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def opened(browser):
    """The page of a run. It may raise no error, and ask for nothing but itself."""
    page, unexpected = browser.new_page(), []
    page.on("pageerror", lambda error: unexpected.append(error))
    page.on("request", lambda request: request.url.endswith("/view.html") or unexpected.append(request.url))

    def make(run, **options):
        view.main(view.Args(run, **options))
        page.goto((run / "view.html").as_uri())
        return page

    yield make
    page.close()
    assert not unexpected


def group(step, *episodes, prompt="1+1", held_out=None):
    def whole(text, reward, **more):
        turns = [{"role": "assistant", "text": text}]
        return {"turns": turns, "reward": reward, "parts": {}, "advantage": None, "finished": True, "length": 1} | more

    asked, members = [{"role": "user", "text": prompt}], [whole(*x[:2], **dict(*x[2:])) for x in episodes]
    return {"step": step, "held_out": held_out, "of": 1, "asked": asked, "gold": "2", "episodes": members}


def made_of(folder, groups, **config):
    (folder / "config.json").write_text(json.dumps({"script": "grpo"} | config))
    write_jsonl(folder / "metrics.jsonl", [{"step": step, "reward/mean": step / 9} for step in range(1, 4)])
    write_jsonl(folder / "sample_groups.jsonl", groups)
    return folder


@pytest.mark.parametrize("script", SCRIPTS)
def test_by_default_a_run_keeps_four_groups_of_a_step_with_their_advantages(light, capsys, script):
    flags = light(script, prompts_per_step=5)
    flags.pop("save_rollouts", None)
    run = train(script, **flags)
    rows = read_jsonl(run / "sample_groups.jsonl")
    assert [(row["step"], row["of"]) for row in rows] == [(1, 5)] * 4 + [(2, 5)] * 4
    assert all(x["advantage"] is not None for row in rows for x in row["episodes"] if x["reward"] is not None)
    assert capsys.readouterr().out.count(", one group") == 1 and not (run / "rollouts.jsonl").exists()
    with pytest.raises(UserError):
        train("gpo", **light("gpo", dataset=str(run / "sample_groups.jsonl")))


def test_an_evaluation_keeps_the_same_32_prompts_and_the_terminal_escapes_text(light, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n}\x1b[2J\n\r", "answer": "\x07"} for n in range(50)])
    options = {"dataset": rows, "eval_dataset": rows, "save_rollouts": False, "prompts_per_step": 1, "kl_coef": 0.0}
    run = train("grpo", **light("grpo", **options, steps=21, eval_every=0, max_new_tokens=2))
    asked = [row["asked"] for row in read_jsonl(run / "sample_groups.jsonl") if row["held_out"]]
    assert len(asked) == 64 and asked[:32] == asked[32:]
    printed = capsys.readouterr().out
    assert printed.count("one group") == 2 and r"\x1b[2J\n\r" in printed and not {*"\x1b\r\x07"} & {*printed}


def test_a_real_run_shows_every_group_from_worst_to_best(light, data, opened):
    rewards = (function("varied"), "overlong")
    run = train("grpo", **light("grpo", turns=True, reward=rewards, eval_dataset=data["text"], group_size=4))
    page, saved = opened(run), rollouts(run, 2)
    assert "shows all 50 completions" in page.inner_text("#coverage") and page.locator("figure").count() == 4
    for card, row in zip(page.locator("article").all(), saved, strict=True):
        known = sorted(x for x in row["rewards"] if x is not None)
        assert [float(text.split()[1]) for text in card.locator(".reward").all_inner_texts()] == pytest.approx(
            known, rel=0.01
        )
        expected = [(x - statistics.mean(known)) / (statistics.stdev(known) + 1e-4) for x in known]
        shown = [float(text.split()[1]) for text in card.locator(".advantage").all_inner_texts()]
        assert shown[-len(known) :] == pytest.approx(expected, abs=0.006)
        assert card.locator(".flag", has_text="truncated").count() == row["finished"].count(False)
        assert card.locator(".part").count() == 8 and card.locator(".gold").count() == 1
    others = [turn["content"] for row in saved for x in row["completions"] for turn in x if turn["role"] != "assistant"]
    assert sorted(page.locator(".turns .outside .text").all_text_contents()) == sorted(others) != []
    page.check("#held-out")
    assert page.locator("h2").all_inner_texts() == ["Before training", "After step 2"] * 5
    left, right = (side.bounding_box() for side in page.locator(".side").all()[:2])
    assert left["y"] == right["y"] and left["x"] < right["x"]


def test_search_filters_and_steps(tmp_path, opened):
    groups = [
        group(1, ("two", 1), ("Needle", 0), prompt="first"),
        group(2, ("a", 1), ("b", 1), prompt="second"),
        group(2, ("a", None), ("b", 1), ("c", 0), prompt="third"),
        group(3, ("a", 0, {"finished": False}), ("b", 1), prompt="fourth"),
    ]
    page = opened(made_of(tmp_path, groups))

    def shown():
        return page.locator(".prompt .text").all_inner_texts()

    assert shown() == ["fourth"]
    page.fill("#slider", "1")
    assert shown() == ["second", "third"]
    page.click("figure svg", position={"x": 60, "y": 30})
    assert shown() == ["first"]
    for name, expected in {"truncated": "fourth", "unscored": "third", "constant": "second"}.items():
        page.check(f"#{name}")
        assert shown() == [expected]
        page.uncheck(f"#{name}")
    page.fill("#search", "needle")
    assert shown() == ["first"]


def test_text_stays_text_and_fits_a_phone(tmp_path, opened):
    turns = [
        {"role": "assistant", "text": HOSTILE, "thought": HOSTILE, "calls": [HOSTILE]},
        {"role": HOSTILE, "text": "x" * 900},
    ]
    hostile = group(1, ("", 1, {"turns": turns, "parts": {HOSTILE: 2}}), prompt=HOSTILE) | {"gold": HOSTILE}
    groups = [hostile, *(hostile | {"step": step, "held_out": HOSTILE} for step in (0, 1))]
    page = opened(made_of(tmp_path, groups, script=HOSTILE, prompt=HOSTILE))
    page.set_viewport_size({"width": 340, "height": 700})
    for tab, count in ("training", 7), ("held-out", 13):
        page.check(f"#{tab}")
        assert page.inner_text("main").count(HOSTILE.partition("\x1b")[0]) == count
        assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 340]
    assert page.title() != "ran" and r"\u001b[2J \u202e" in page.inner_text("main")


def test_a_large_run_draws_one_page_of_groups_and_says_when_it_is_a_sample(tmp_path, opened):
    groups = [
        group(1 + number // 500, *((f"{number} {i}", i) for i in range(8))) | {"of": 500} for number in range(12_500)
    ]
    page = opened(made_of(tmp_path, groups))
    assert "all 100,000 completions" in page.inner_text("#coverage") and page.locator("article").count() == 20
    page.click("#more")
    assert page.locator("article").count() == 40
    assert "a sample: 7,144 completions of the 100,000" in opened(tmp_path, max_megabytes=1.1).inner_text("#coverage")


@pytest.mark.parametrize("name", ["1/run", "1/chat/gpo", "2/run", "3/run", "3/viewed"])
def test_a_stored_run_opens_with_what_it_has(tmp_path, opened, name):
    run = shutil.copytree(ROOT / "tests/formats" / name, tmp_path / "run")
    page = opened(run)
    assert page.locator("figure").count() >= 3
    assert page.locator(".episode").count() == (0 if "gpo" in name else 6)
    assert page.locator(".advantage").count() == (6 if "viewed" in name else 0)


def test_a_users_file_is_not_replaced(tmp_path):
    (made_of(tmp_path, []) / "view.html").write_text("mine")
    with pytest.raises(UserError, match="view.html exists"):
        view.main(view.Args(tmp_path))


def test_an_offline_run_says_so_and_leads_with_its_loss(light, data, opened):
    page = opened(train("gpo", **light("gpo", eval_dataset=data["text"])))
    assert "This run is offline" in (text := page.locator("#coverage").inner_text()) and "--save-rollouts" not in text
    names = page.locator("figcaption b").all_inner_texts()
    assert names[0] == "eval/loss" and not any("reward" in name for name in names)
    page.check("#held-out")
    assert all("the data's completion" in title for title in page.locator("h2").all_text_contents())


def varied_run(folder):
    cut = {"finished": False}
    groups = [
        *(group(step, ("a", 0), ("b", 1), prompt=f"step {step}") for step in (1, 2, 3)),
        group(2, ("a", 0, cut), ("b", 0), prompt="cut"),
        group(3, ("a", None), ("b", None), prompt="no score"),
    ]
    for step in 0, 3:  # both completions are truncated before training, and one after it
        groups += [group(step, ("a", 0, cut if step == 0 or n else {}), prompt=str(n), held_out="test") for n in (0, 1)]
    made_of(folder, groups)
    write_jsonl(folder / "metrics.jsonl", [{"step": 1, "kl": -0.00109, "loss": 1}, {"step": 3, "kl": 2, "entropy": 1}])
    return folder


def prompts(page):
    return page.locator(".prompt .text").all_inner_texts()


def add_curve(page, name):
    page.select_option("#curve", name)
    page.click("#add-curve")


@pytest.mark.parametrize("tab", ["training", "held-out"])
def test_a_reload_and_the_back_button_keep_the_view(tmp_path, opened, tab):
    page = opened(varied_run(tmp_path))
    page.check(f"#{tab}")
    page.check("#truncated")
    page.fill("#search", "a")
    page.fill("#slider", "1" if tab == "training" else "0")
    add_curve(page, "kl")
    page.get_by_label("Remove entropy").click()

    def state():
        ticked = page.eval_on_selector_all("input:checked", "inputs => inputs.map(x => x.id)")
        return ticked, page.input_value("#search"), page.inner_text("#count"), page.inner_text("#curves"), prompts(page)

    before = state()
    assert before[0] == [tab, "truncated"] and before[-1] == (["cut"] if tab == "training" else ["0", "1"])
    page.reload()
    assert state() == before
    page.goto("about:blank")
    page.go_back()
    assert state() == before


def test_a_long_label_of_a_curve_is_whole(tmp_path, opened):
    page = opened(varied_run(tmp_path))
    add_curve(page, "kl")
    assert page.locator("svg text", has_text="-0.00109").evaluate("label => label.getBBox().x") >= 0


def test_held_out_filters_count_the_named_step_and_a_group_of_one_is_not_constant(tmp_path, opened):
    page = opened(varied_run(tmp_path))
    page.check("#held-out")
    for name, count in ("truncated", 1), ("constant", 0):
        page.check(f"#{name}")
        assert page.inner_text("#count") == f"{count} of 2 groups at step 3."
        page.uncheck(f"#{name}")


def test_arrow_keys_add_no_curve_and_an_added_one_can_be_removed(tmp_path, opened):
    page = opened(varied_run(tmp_path))
    for _ in range(2):
        page.press("#curve", "ArrowDown")
    page.click("#add-curve")
    assert page.locator("figcaption b").all_inner_texts() == ["entropy", "loss"]
    page.get_by_label("Remove loss").click()
    assert page.locator("figcaption b").all_inner_texts() == ["entropy"]


def test_hits_are_marked_and_found_in_long_text_and_in_tool_calls(tmp_path, opened):
    call = json.dumps({"name": "weather", "arguments": {"city": "Zürich"}})
    called = {"turns": [{"role": "assistant", "text": "", "calls": [call]}]}
    page = opened(made_of(tmp_path, [group(1, ("line\n" * 300 + "(A+b)", 0)), group(1, ("", 0, called))]))
    for query, hit in ("zürich", "Zürich"), ("(a+b", "(A+b"):
        page.fill("#search", query)
        assert page.locator("article").count() == 1 and page.locator("mark").all_inner_texts() == [hit]
    page.press("#search", "Enter")
    assert 0 < page.locator("mark").bounding_box()["y"] < page.viewport_size["height"]


def test_the_slider_works_and_keeps_its_step_after_a_filter_and_another_tab(tmp_path, opened):
    page = opened(varied_run(tmp_path))
    page.fill("#slider", "0")
    page.check("#truncated")
    page.uncheck("#truncated")
    page.check("#held-out")
    page.check("#training")
    assert prompts(page) == ["step 1"]
    page.fill("#slider", "1")
    assert prompts(page) == ["step 2", "cut"]


def test_a_group_with_no_score_is_unscored_and_not_constant(tmp_path, opened):
    page = opened(varied_run(tmp_path))
    assert page.locator(".prompt .flag").all_inner_texts() == ["unscored"]
    page.check("#constant")
    assert prompts(page) == ["cut"]


@pytest.mark.parametrize("text", ["", "3"])
def test_a_damaged_list_of_outputs_gets_a_message_before_any_work(tmp_path, text):
    (made_of(tmp_path, []) / ".plainrl-outputs.json").write_text(text)
    with pytest.raises(UserError, match="plainrl-outputs.json is damaged"):
        view.main(view.Args(tmp_path))
    assert not (tmp_path / "view.html").exists()
