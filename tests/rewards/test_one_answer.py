"""A reply has at most one answer, and a gold answer may have several names."""

import random

import pytest
from support import ROOT

from benchmark.lab.runs import train
from benchmark.lib.files import read_jsonl
from common.data.columns import gold_answer
from common.episodes import Prompt
from common.errors import UserError
from common.extras.answers import check_golds
from common.extras.answers import rewards as builtin_rewards
from common.extras.answers.matching import is_correct, is_symbolic, matches_only_as_text

INPUTS = ROOT / "tests/inputs"
FORMS = ["@", "The answer is @", "Answer: @", "**Final answer:** @", "\\boxed{@}", "<answer>@</answer>", "#### @"]
FORMS += ["so it is $@$", "not @", "(I first got @)", "Choice @ is correct", "答案是@", "x = @", "(@)", "Wait, @"]
JOINTS = [" ", ", ", ". ", "\n", "\n\n", " or ", " and ", "; ", "! ", " because ", "。", "", "</think>"]


def paid(reward, reply, cell):
    return reward([[{"role": "assistant", "content": reply}]], [gold_answer(cell)])[0]


@pytest.mark.parametrize(
    "golds",
    [["4", "-4", "42", "3/4", "1,234"], ["A", "B", "yes", "Mira T", "Mira T. Olsen", "Paris", "Paris, Texas"]],
    ids=["numbers", "texts"],
)
def test_no_reply_is_paid_for_two_different_answers(golds):
    rng, winners = random.Random(0), []
    for _ in range(300):
        parts = [rng.choice(FORMS).replace("@", rng.choice(golds)) for _ in range(rng.randint(1, 4))]
        reply = "".join(part + rng.choice(JOINTS) for part in parts)
        lenient = {gold for gold in golds if is_correct(reply, gold)}
        strict = {gold for gold in golds if is_correct(reply, gold, strict=True)}
        assert len(lenient) <= 1 and strict <= lenient, reply
        winners += lenient
    assert len(winners) > 100 and set(winners) == set(golds)  # a check that pays nothing must not pass


@pytest.mark.parametrize("case", read_jsonl(INPUTS / "answers_stated.jsonl"), ids=lambda case: case["kind"])
def test_stated_answers_and_spaced_formulas(case):
    assert paid(builtin_rewards.answer, case["reply"], case["gold"]) == case["right"]
    assert paid(builtin_rewards.strict_answer, case["reply"], case["gold"]) == 0


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("The answer is 36, not 42.", "36", "42"),
        ("The answer is 15. (I first got 12.)", "15", "12"),
        ("Answer: 34 (checked with 2 methods)", "34", "2"),
        ("**Answer:**\n34\n\nChecked with 2 methods.", "34", "2"),
        ("The answer is $x = 7.$ It took 3 steps.", "7", "3"),
        ("The final answer is about $1,200, for 3 days.", "1200", "3"),
        ("Answer: 12\n" + "Each box holds 4 pens. " * 200, "12", "4"),
        ("The answer is 0.5. So the answer is 1/2.", "0.5", "2"),
        ("Answer: 5\n\\boxed{6}", "6", "5"),
        ("The answer is 40. Wait, I forgot 2. It is 42.", "42", "40"),
        ("The answer is A. Actually, the answer is B.", "B", "A"),
        ("Answer: 48 / 2 = 24 in May.\nIn all, 72.", "72", "24"),
        ("Answer:\n1. Add the 2 months.\n2. That makes 72.", "72", "1"),
        ("Answer: Let's think.\nThe answer is Paris.", "Paris", "Let's think"),
        ("The first option is A. The correct option is (B).", "B", "A"),
        ("The answer is St. Louis. It is on a river.", "St. Louis", "St"),
        ("The answer is Love Actually.", "Love Actually", "Love"),
        ("The answer is 41. Or maybe 42.", None, "41"),
        ("The answer is 41. Or maybe 42.", None, "42"),
        ("Answer: Rome\nAnswer: Paris", None, "Paris"),
        ("Choice A is correct. Choice B is correct.", None, "B"),
        ("The answer is 5! ways.", None, "5"),
        ("The answer is not 42.", None, "42"),
        ("It is 36, not 42.", None, "42"),
    ],
    ids=lambda text: str(text)[:40],
)
def test_which_answer_a_reply_gives(reply, right, wrong):
    assert not is_correct(reply, wrong)
    assert right is None or is_correct(reply, right)


def test_math_verify_reads_the_stated_answer_too():
    for reply in "The answer is 36, not 42.", "The answer is $6^2$. I first got $42$.":
        assert [paid(builtin_rewards.math_verify, reply, gold) for gold in ("36", "42")] == [1, 0]
    assert paid(builtin_rewards.math_verify, "Answer: 41\nAnswer: 42", "42") == 0


@pytest.mark.parametrize("reward", [builtin_rewards.answer, builtin_rewards.strict_answer])
def test_any_one_name_of_the_gold_answer_is_paid(reward):
    names = read_jsonl(INPUTS / "aliases.jsonl")[0]["answer"]
    replies = ["the Lenn", "river lenn", "the Aire", "the Lenn or the Aire"]
    assert [paid(reward, f"\\boxed{{{reply}}}", names) for reply in replies] == [1, 1, 0, 0]
    assert [paid(reward, f"#### {reply}", ["12", "a dozen"]) for reply in ("12.0", "A dozen", "13")] == [1, 1, 0]


def test_math_verify_takes_any_name_too():
    names = ["\\frac{\\pi}{2}", "90"]
    scores = [paid(builtin_rewards.math_verify, f"\\boxed{{{x}}}", names) for x in ("\\pi/2", "90", "45")]
    assert scores == [1, 1, 0]


def test_names_earn_no_warning():
    gold = gold_answer(["Apollo 11", *["the first landing on the Moon"] * 9])
    assert not is_symbolic(gold) and not matches_only_as_text(gold)


@pytest.mark.parametrize("cell", [[2, 3], ["2", "3"], "['2', 'two']"])
def test_a_list_that_holds_no_names_is_one_answer(cell):
    assert gold_answer(cell) == str(cell)
    assert [paid(builtin_rewards.answer, f"\\boxed{{{reply}}}", cell) for reply in (2, cell)] == [0, 1]
    assert matches_only_as_text(str(cell)) or is_symbolic(str(cell))


@pytest.mark.parametrize("cell", [["A", "D"], ["(a)", "(b)"], {"target": 10}, [{"text": "a"}, {"text": "b"}]])
@pytest.mark.parametrize("reward", [builtin_rewards.answer, builtin_rewards.math_verify])
def test_no_reward_scores_a_gold_answer_of_several_parts(reward, cell):
    with pytest.raises(UserError, match="several parts.*--answer-column"):
        paid(reward, "A", cell)


@pytest.mark.parametrize("file", ["several_letters", "object_gold"])
def test_such_data_is_refused_at_start_up(small, file):
    with pytest.raises(UserError, match="several parts.*--answer-column"):
        train("grpo", **small("grpo", dataset=str(INPUTS / f"{file}.jsonl"), reward="answer", steps=0))


def test_a_reward_that_needs_no_gold_answer_takes_such_data(light, capsys):
    train("grpo", **light("grpo", dataset=str(INPUTS / "object_gold.jsonl"), reward="countdown", steps=0))
    assert "kept 1 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "reply", "score"),
    [
        (2 / 3, "The answer is 2/3.", 1),
        (0.1 + 0.2, "The answer is 0.3.", 1),
        ("-0.666666666666667", "-2/3", 1),
        (2 / 3, "0.667", 0),
        (0.67, "2/3", 0),
        (10**16, str(10**16 + 1), 0),
    ],
)
def test_only_the_rounding_of_a_float_is_forgiven(cell, reply, score):
    assert paid(builtin_rewards.answer, reply, cell) == score


@pytest.mark.parametrize(
    ("text", "score"), [("or maybe B", 0), ("or possibly B", 0), ("wren, maybe B", 0), ("oranges", 1), ("vitamin D", 1)]
)
def test_a_choices_text_may_hold_no_second_guess(text, score):
    assert paid(builtin_rewards.strict_answer, f"<answer>(A) {text}</answer>", "A") == score


@pytest.mark.parametrize(
    ("nums", "expression", "score"),
    [
        ([2, 3, 4], r"2 \times 3 + 4", 1),
        ([8, 4, 8], r"8 \div 4 + 8", 1),
        ([8, 4, 8], r"\frac{8}{4} + 8", 1),
        ([8, 2, 2, 1, 4], r"\dfrac{\frac{8}{2}}{2} \cdot \left(1 + 4\right)", 1),
        ([12, 8, 2], r"\frac{12 + 8}{2}", 1),
        ([2, 3, 4], r"2 \times 5", 0),
        ([5, 4, 2], r"5\frac{4}{2}", 0),
    ],
)
def test_countdown_reads_latex(nums, expression, score):
    reply = [{"role": "assistant", "content": f"\\boxed{{{expression}}}"}]
    assert builtin_rewards.countdown([reply], [nums], [10]) == [score]


@pytest.mark.parametrize(
    ("gold", "warning"),
    [
        *((gold, None) for gold in ("option1", "H2O", "C++", "2024-01-05", "Apollo 11", "So I think the answer is no")),
        *((gold, "math_verify") for gold in (r"\frac{\sqrt{2}}{2}", "x^2", "2x + 1", "(1, 2)")),
        ("The ice slowly melts and turns into water", "must match exactly"),
    ],
)
def test_math_verify_is_advised_for_formulas_alone(capsys, gold, warning):
    check_golds([Prompt([], gold=gold)], [], ["answer"])
    assert [warning in line for line in capsys.readouterr().out.splitlines()] == ([True] if warning else [])


UNMARKED = read_jsonl(INPUTS / "answers_unmarked.jsonl") + [
    {"gold": "42", "reply": reply, "finished": finished, "right": right}
    for reply, finished, right in [
        ("So the answer is 42", False, 0),  # the next token might have been a digit
        ("The answer is 42. Next, we", False, 1),
        ("\\boxed{42}, and", False, 1),
        ("It is 41. Or perhaps 42.", True, 0),
        ("42 or more", True, 0),
        ("42 is not the total.", True, 0),
        ("There can be at most 42.", True, 0),
        ("It cannot be 42.", True, 0),
        ("It was not easy. So 40 + 2 = 42 for them.", True, 1),
    ]
]


@pytest.mark.parametrize("case", UNMARKED, ids=lambda case: case["reply"])
def test_an_unmarked_number_counts_only_if_a_finished_reply_asserts_it(case):
    talk = [{"role": "user", "content": case.get("question", "")}, {"role": "assistant", "content": case["reply"]}]
    inputs = [talk], [case["gold"]], (), [case.get("finished", True)]
    assert builtin_rewards.answer(*inputs) == [case["right"]]
    if case["gold"].isdigit():
        assert builtin_rewards.math_verify(*inputs) == [case["right"]]


def test_a_solution_with_different_boxes_has_no_gold_answer():
    assert gold_answer("so $x = \\boxed{2}$ or $x = \\boxed{3}$.") == ""
    assert gold_answer("\\boxed{1/2}, that is \\boxed{0.5}") == "0.5"
