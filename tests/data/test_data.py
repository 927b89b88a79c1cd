"""The shapes of data that people bring, and the tokens that they become."""

import re
from pathlib import Path

import datasets
import pytest
from PIL import Image

from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib import tiny
from benchmark.lib.files import read_jsonl, write_jsonl
from common.chat.images import open_images
from common.chat.messages import as_messages
from common.chat.tokenizer import Tokenizer
from common.data.prompts import Order, PromptFormat, load_prompts
from common.data.readers import read_rows
from common.errors import UserError
from common.extras.answers.tasks import arithmetic, sentiment
from common.extras.formats import ShapedColumns
from common.extras.offline.groups import load_groups
from common.extras.offline.scored import EXAMPLES
from common.models.loader import Source
from common.task import Task

INPUTS = Path(__file__).parent.parent / "inputs"
ASK = [{"role": "user", "content": "2+2?"}]
OPENING = "<s>system:be good<end>\nuser:2+2?<end>\nassistant:"


def reply(text):
    return [{"role": "assistant", "content": text}]


@pytest.fixture
def load(model, tmp_path):
    """Rows in; out come prompts as (text, gold), or groups as (prompt, [(trained text, reward)])."""

    def run(rows, name="llama", groups=False, reply_tokens=20, needs_gold=False, chat_template=True, **options):
        tokenizer = Tokenizer(name if "/" in name else model(name), chat_template=chat_template)
        file = rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        form = PromptFormat(tokenizer, **options)
        if not groups:
            return [(tokenizer.decode(p.ids, True), p.gold) for p in load_prompts(file, form, reply_tokens, needs_gold)]
        return [
            (
                tokenizer.decode(group[0].prompt.ids, True),
                [(tokenizer.decode(e.chosen_ids, True), e.reward) for e in group],
            )
            for group in load_groups(file, form, reply_tokens)
        ]

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"question": "2+2?", "answer": "2+2=<<2+2=4>>4\n#### 4"},
        {"prompt": ASK, "reward_model": {"ground_truth": "4"}, "data_source": "x", "extra_info": {"answer": "no"}},
        {"prompt": "2+2?", "solution": "4"},
        {"messages": ASK + reply("it is \\boxed{4}")},
        {"problem": "2+2?", "solution": "so \\boxed{4}.", "messages": reply("other")},
        {"problem": "2+2?", "solution": "long", "answer": 4},
        {" Question ": "2+2?", "Final Answer": "4"},
    ],
    ids=["gsm8k", "verl", "trl", "messages", "numina", "numina with answer", "spelling"],
)
def test_usual_shapes_need_no_flags(load, row):
    assert load([row], needs_gold=True) == [(OPENING, "4")]


def test_verl_parquet_and_the_datasets_image_type(load, tmp_path):
    rows = [
        {"prompt": ASK, "reward_model": {"ground_truth": "4"}, "image": image}
        for image in (Image.new("RGB", (8, 8)), None)
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    with_image = OPENING.replace("user:", "user:<vision>" + "<image>" * 4)
    assert load(str(tmp_path / "rows.parquet"), "qwen2_vl") == [(with_image, "4"), (OPENING, "4")]


def test_template_system_prompt_and_answer_column(load):
    row = {"nums": [1, 2], "text": "{nums} {0} }", "meta": {"gold": 3}}
    tokenizer = tiny.make_tokenizer()
    expected = "<s>system:go<end>\nuser:[1, 2] {nums} {0} } \\boxed{} {text}<end>\nassistant:"
    loaded = load([row], prompt="{nums} {text} \\boxed{} {{text}}", system_prompt="go", answer_column="meta.gold")
    assert loaded == [(tokenizer.decode(tokenizer.encode(expected, add_special_tokens=False)), "3")]


def test_exactly_one_bos_and_no_eos(load, tmp_path):
    assert load([{"prompt": "hi"}, {"prompt": "<s>hi"}], chat_template=False) == [("<s>hi", "")] * 2
    appends_eos = tiny.build("llama", tmp_path / "m", tokenizer=tiny.make_tokenizer(None, "<s> $A </s>"))
    assert load([{"prompt": "hi"}], appends_eos) == [("<s>hi", "")]
    assert load([{"prompt": "hi"}], "t5") == [("hi</s>", "")]


def test_a_prompt_may_start_the_reply(load):
    assert load([{"prompt": ASK + reply("it is")}]) == [(OPENING + "it is", "")]


def test_unusable_rows_are_dropped_counted_and_located(load, capsys):
    rows = [
        {"prompt": text, "answer": gold}
        for text, gold in [("2+2?", 4), ("1" * 60, 1), (" ", 1), ("hi", ""), ("1" * 10**6, 1)]
    ]
    assert load(rows, max_prompt_tokens=60, needs_gold=True) == [(OPENING, "4")]
    printed = capsys.readouterr().out
    for line in (
        "kept 1 rows, dropped 4",
        r"2: over --max-prompt-tokens 60 .*line 2",
        "1: empty prompt .*line 3",
        "1: empty gold answer, .*line 4",
    ):
        assert re.search(line, printed)
    assert len(load(rows[:2], "gpt2", reply_tokens=60)) == 1
    assert "context of 128" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"nums": [1], "target": 1}], {}, r"line 1: .*\['nums', 'target'\].*--prompt"),
        ([{"question": "a"}, {"title": "b"}], {}, r"rows.jsonl, line 2: there is no column 'question'.*\['title'\]"),
        ([{"question": "a"}], {"needs_gold": True}, "--answer-column"),
        ([{"prompt": [{"text": "a"}]}], {}, "a role and a content"),
        ([{"prompt": "\ud83d"}], {}, "line 1: .*surrogate"),
        ([{"prompt": "a"}, {"prompt": "a", "image": "a.png"}], {}, "line 2: the row has an image"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}], {}, "has an image"),
        ([{"prompt": "a", "image": "absent.png"}], {"name": "idefics3"}, "line 1: cannot read an image"),
        ([{"prompt": "a", "chosen": "\ud83d", "rejected": "b"}], {"groups": True}, "line 1: .*surrogate"),
        ([], {}, "no rows"),
        ([{"prompt": "a"}], {"groups": True}, "gpo.py needs the columns"),
        ([{"prompt": "a", "completions": ["b"], "rewards": [1, 2]}], {"groups": True}, "same length"),
        ([{"prompt": "a", "completion": "b", "reward": "inf"}], {"groups": True}, "infinite"),
    ],
)
def test_bad_rows(load, rows, options, message):
    with pytest.raises(UserError, match=message):
        load(rows, **options)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "2+2?", "completions": ["4", "5", "6"], "rewards": [1, 0, None]}],
        [{"prompt": ASK, "completions": [reply("4"), reply("5")], "rewards": [1, 0]}],
        [{"prompt": "2+2?", "chosen": "4", "rejected": "5"}],
        [{"chosen": ASK + reply("4"), "rejected": ASK + reply("5")}],
        [
            {
                "prompt": "2+2?",
                "chosen": ASK + reply("4"),
                "rejected": ASK + reply("5"),
                "score_chosen": 1,
                "score_rejected": 0,
            }
        ],
        [{"prompt": "2+2?", "completion": "4", "reward": 1}, {"prompt": "2+2?", "completion": "5", "reward": "0"}],
        [
            {"prompt": ASK, "completion": reply("4"), "label": True},
            {"prompt": ASK, "completion": reply("5"), "label": "FALSE"},
        ],
        [
            {
                "prompt": "2+2?",
                "completions": ["4", "5"],
                "rewards": [1, 0],
                "prompt_ids": [9],
                "completion_ids": [[9], [9]],
                "tokenizer": "other",
            }
        ],
    ],
)
def test_scored_shapes(load, rows):
    assert load(rows, groups=True) == [(OPENING, [("4<end>", 1), ("5<end>", 0)])]


def test_a_text_pair_shares_its_start_and_keeps_its_scores(load):
    rows = [{"chosen": "it is nice", "rejected": "it is not", "score_chosen": 7, "score_rejected": 6.5}]
    assert load(rows, groups=True, chat_template=False) == [("<s>it is", [(" nice</s>", 7), (" not</s>", 6.5)])]


def test_a_completion_that_was_cut_gets_no_end_token(load):
    rows = [
        {"prompt": "2+2?", "completions": ["12345", "12", "12"], "rewards": [1, 2, 3], "finished": [True, False, True]}
    ]
    assert load(rows, groups=True, reply_tokens=4) == [(OPENING, [("1234", 1), ("12", 2), ("12<end>", 3)])]


def test_a_stored_tool_call_is_trained_and_its_result_is_not(load):
    conversation = [
        {"role": "assistant", "tool_calls": [{"name": "add"}]},
        {"role": "tool", "content": "44"},
        *reply("4"),
    ]
    rows = [{"prompt": ASK, "completions": [conversation], "rewards": [1]}]
    assert load(rows, groups=True, reply_tokens=99) == [(OPENING, [("call add<end>4<end>", 1)])]


@pytest.mark.parametrize("options", [{}, {"turns": True}, {"name": "qwen2_vl"}], ids=str)
def test_gpo_reads_saved_rollouts_with_their_ids(light, options):
    flags = light("grpo", steps=1, **options)
    folder = train("grpo", **flags)
    file = str(folder / "rollouts.jsonl")
    groups = load_groups(file, PromptFormat(Tokenizer(flags["model"])), 1024)
    for group, row in zip(groups, rollouts(folder), strict=True):
        assert (list(group[0].prompt.ids), [e.ids for e in group]) == (row["prompt_ids"], row["completion_ids"])
    offline = train("gpo", **light("gpo", model=flags["model"], dataset=file, steps=1))
    for name in ("completion_tokens", "reward/mean", "truncated"):
        assert metrics(offline)[0][name] == pytest.approx(metrics(folder)[0][name])


def test_sources_are_joined_and_shown(light, data, tmp_path, capsys):
    (tmp_path / "more.txt").write_text("one more\n")
    folder = train(
        "grpo", **light("grpo", dataset=[data["text"], str(tmp_path / "more.txt")], prompts_per_step=6, steps=1)
    )
    assert {row["prompt"] for row in rollouts(folder)} == {
        "one more",
        *(row["prompt"] for row in read_jsonl(Path(data["text"]))),
    }
    printed = capsys.readouterr().out
    assert "prompt from 'prompt', gold answer from answer" in printed
    assert "user:add 2=<end>" in printed and "gold answer: '0'" in printed


def test_each_epoch_is_a_new_permutation():
    first, second = (order := Order(20, seed=0)).take(20), order.take(20)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


def test_built_in_tasks_hold_problems_out_and_have_right_answers():
    def problems(held_out):
        return {frozenset(re.findall(r"\d+", row["question"])) for row in arithmetic(held_out)}

    assert len(problems(True)) == 100 and not problems(True) & problems(False)
    assert not {row["prompt"] for row in sentiment(True)} & {row["prompt"] for row in sentiment(False)}
    for row in arithmetic(False):
        a, sign, b = re.search(r"(\d+) (.) (\d+)", row["question"]).groups()
        assert int(row["answer"]) == int(a) + int(sign + b) >= 0
        assert [text.endswith(f" {row['answer']}.") for text in row["completions"]] == row["rewards"]


def test_the_templates_end_of_turn_stops_a_base_model(tmp_path):
    folder = tiny.build("llama", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert set(Tokenizer(folder).stop_ids) == {tiny.VOCABULARY["</s>"], tiny.VOCABULARY["<end>"]}


def test_gold_answers_that_nothing_will_match_earn_a_warning(model, tmp_path, capsys):
    golds = ["first add, then carry. " * 9, "1.234,5", "1,5", "1,234", "5E+03", "Paris"]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"a{i}", "solution": x} for i, x in enumerate(golds)])
    assert Task(Tokenizer(model()), dataset=[rows], reward=["answer"], max_new_tokens=9).train[4].gold == "5000"
    assert "Warning: 3 gold answers" in capsys.readouterr().out


def test_a_pair_with_an_unusual_prompt_column_is_refused(load):
    with pytest.raises(UserError, match="task.*--prompt"):
        load([{"task": "a", "chosen": "yes", "rejected": "no"}], groups=True)


@pytest.mark.parametrize(
    ("file", "template", "text", "gold"),
    [
        ("body_question", "{Body}\n\n{Question}", "Mia has 9 plums and eats 4.\n\nHow many are left?", "5.0"),
        ("choices", "{question}\n\n{choices}", "a planet?\n\nA. Sirius\nB. Mars\nC. Titan\nD. Vega", "B"),
    ],
)
def test_a_template_joins_the_parts_of_a_question(file, template, text, gold):
    (row,) = read_jsonl(f"{INPUTS}/{file}.jsonl")
    content, found = ShapedColumns(row, template, None).read(row)
    assert content.endswith(text) and found == gold


def test_alpaca_sharegpt_and_transcripts():
    (alpaca,) = read_jsonl(INPUTS / "alpaca.jsonl")
    conversation = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4 (plums)"}]
    assert ShapedColumns(alpaca, None, None).read(alpaca) == ("Add the numbers.\n\n3 and 4", "7")
    for row in {"conversations": conversation}, {"text": "Human: 2+2?\n\nAssistant: 4"}:
        assert ShapedColumns(row, None, None, chat=True).read(row) == (ASK, "4")


@pytest.mark.parametrize(
    ("file", "question", "replies"),
    [
        ("sharegpt", "Name a colour.", ["Blue.", "Seven."]),
        ("transcript", "Is tea a drink?", ["I think it is.", "I think not."]),
    ],
)
def test_pairs_in_other_peoples_shapes(model, file, question, replies):
    ((*group,),) = load_groups(f"{INPUTS}/pair_{file}.jsonl", PromptFormat(Tokenizer(model())), 99)
    assert group[0].prompt.content == [{"role": "user", "content": question}] and [e.text for e in group] == replies


def test_a_pairs_shared_turns_are_its_prompt_and_a_null_is_left_out(load, capsys):
    conversation = [{"role": "user", "content": "hi"}, *reply("ho"), *ASK]
    pair = {"chosen": conversation + reply("4"), "rejected": conversation + reply("5")}
    assert load([pair | {"prompt": "2+2?"}], groups=True) == load([pair], groups=True)
    assert "user:hi" in load([pair], groups=True)[0][0]
    assert load([{"prompt": "2+2?", "chosen": "4", "rejected": None}], groups=True) == [(OPENING, [("4<end>", 1)])]
    assert "1 unscored or empty" in capsys.readouterr().out


def test_odd_tables(load, capsys):
    assert [gold for _, gold in load(f"{INPUTS}/odd_golds.csv", needs_gold=True)] == ["(7)"]
    assert "dropped 3: empty gold answer, a mark such as NaN" in capsys.readouterr().out
    with pytest.raises(UserError, match="1.234 is ambiguous"):
        load(f"{INPUTS}/thousands_point.csv")
    with pytest.raises(UserError, match="header is missing"):
        load(f"{INPUTS}/headerless.csv")


@pytest.mark.parametrize(
    ("rows", "groups", "unused"),
    [
        (f"{INPUTS}/hidden_tests.jsonl", False, ["test"]),
        ([{"prompt": "a"}, {"prompt": "b", "context": "story"}], False, ["context"]),
        ([{"prompt": ASK, "passage": "story", "reward_model": {"ground_truth": 4}}], False, ["passage"]),
        ([{"input": "2+2?", "chosen": "it is 4", "rejected": "it is 5"}], True, ["input"]),
        ([{"Instruction": "a", "input": "b", "output": "c", "system": "d"}], False, None),
        ([{"prompt": "a", "completion": "b", "reward": 1}], True, None),
    ],
    ids=range(6),
)
def test_unused_columns_are_named_and_no_prompt_is_guessed(load, capsys, rows, groups, unused):
    load(rows, groups=groups)
    printed = capsys.readouterr().out
    assert (f"does not see: {unused}." in printed and "--prompt" in printed) if unused else "not see" not in printed
    assert "{" not in printed


def test_a_refusal_names_the_column_and_the_way_on(load):
    with pytest.raises(UserError, match=r"(?s)gold answer from answer.*--answer-column .*'label'"):
        load(f"{INPUTS}/null_answer_label.jsonl", needs_gold=True)
    assert load(f"{INPUTS}/null_answer_label.jsonl", needs_gold=True, answer_column="label")[0][1] == "A"
    with pytest.raises(UserError, match="line 1: in the column 'chosen', .*`completions`"):
        load(f"{INPUTS}/pair_of_lists.jsonl", groups=True)
    with pytest.raises(UserError, match="in the column 'prompt', .*--prompt"):
        load([{"prompt": ["2+2?", "And 3?"]}])
    assert load([{"prompt": ["2+2?", "And 3?"]}], prompt="{prompt.0}") == [(OPENING, "")]


def test_a_row_of_totals_is_not_trained(load, capsys):
    assert [len(replies) for _, replies in load(f"{INPUTS}/total_row.tsv", groups=True)] == [2]
    assert re.search("dropped 1: no completion has both text and a score .*line 3", capsys.readouterr().out)
    assert len(load([{"chosen": "it is 4", "rejected": "it is 5"}, {"chosen": "", "rejected": ""}], groups=True)) == 1


def test_a_template_that_writes_a_transcript_gives_messages(load):
    assert load([{"question": "2+2?"}], prompt="Human: {question}\n\nAssistant:") == [(OPENING, "")]


def test_alpacas_text_column_does_not_leak_its_answer(load, capsys):
    row = {"instruction": "2+2?", "input": "", "output": "4", "text": "Below is a task for you. 2+2? ### Response: 4"}
    assert load([row]) == [(OPENING, "4")] and "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "text", "gold"),
    [
        ({"mc1_targets": {"choices": ["yes", "no"], "labels": [1, 0]}, "answer": 0}, "A. yes\nB. no", "A"),
        ({"choices": '["E. coli", "S. aureus"]', "answer": "1"}, "A. E. coli\nB. S. aureus", "B"),
        ({"choices": ["7", "0"], "answer": "7"}, "A. 7\nB. 0", "7"),
    ],
)
def test_choices_and_their_gold_answer_agree(row, text, gold):
    columns = ShapedColumns(row, f"Pick:{{{next(iter(row))}}}", None)
    columns.study([("line 1", row)])
    assert columns.read(row) == (f"Pick:{text}", gold)


def test_flat_rows_under_other_system_messages_are_other_groups(load):
    rows = [{"prompt": "2+2?", "system": system, "completion": "4", "reward": 1} for system in ("a", "b", "a")]
    assert [len(replies) for _, replies in load(rows, groups=True)] == [2, 1]


def test_a_pair_keeps_its_last_question_once(load):
    conversation = [{"role": "system", "content": "hi"}, *ASK]
    pair = {"prompt": "2+2?", "chosen": conversation + reply("4"), "rejected": conversation + reply("5")}
    assert load([pair], groups=True, prompt="so {prompt}")[0][0] == "<s>system:hi<end>\nuser:so 2+2?<end>\nassistant:"
    empty = {"chosen": "Human: 2+2?\n\nAssistant: 4", "rejected": "Human: 2+2?\n\nAssistant: "}
    assert load([empty], groups=True) == [(OPENING, [("4<end>", 1), ("<end>", 0)])]


def test_a_huge_prompt_is_dropped_by_its_start_and_long_tokens_are_kept(tmp_path, monkeypatch):
    wide = tiny.make_tokenizer(None)
    wide.add_tokens(["a" * 200])
    tokenizer = Tokenizer(tiny.build("llama", tmp_path / "m", tokenizer=wide))
    monkeypatch.setattr(tokenizer, "vocab_size", len(wide))
    lengths, inner = [], type(tokenizer.inner).__call__

    def spy(self, text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return inner(self, text, **options)

    monkeypatch.setattr(type(tokenizer.inner), "__call__", spy)
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1+" * 7000}, {"prompt": "a" * 200 * 59}])
    (kept,) = load_prompts(file, PromptFormat(tokenizer, max_prompt_tokens=60), 1, needs_gold=False)
    assert len(kept.ids) == 60 and max(lengths) == 200 * 59


def test_a_token_that_the_model_lacks_is_refused_with_its_row(load, model, tmp_path):
    wide = tiny.make_tokenizer()
    spare = Source(model()).config.vocab_size - len(wide)
    wide.add_tokens([*(f"<spare{i}>" for i in range(spare)), "<plan>"])
    folder = tiny.build("llama", tmp_path / "m", tokenizer=wide)
    with pytest.raises(UserError, match="added_token.jsonl, line 2: the token '<plan>'.*resize_token_embeddings"):
        load(f"{INPUTS}/added_token.jsonl", folder)
    with pytest.raises(UserError, match="line 1: the token '<plan>'"):
        load([{"prompt": "a", "chosen": "<plan>", "rejected": "b"}], folder, groups=True)


@pytest.mark.parametrize("file", ["roots.tsv", "thousands.tsv", "decimal_comma.tsv", "commas.tsv"])
def test_a_gold_answer_with_a_comma_between_tabs_is_refused(load, file):
    with pytest.raises(UserError, match=f"{file}, line 2: the comma in .* may mark decimals"):
        load(f"{INPUTS}/{file}", needs_gold=True)


def test_arrows_json_type_gives_the_rows_of_the_file(tmp_path):
    source = INPUTS / "mixed_types.jsonl"
    table = datasets.Dataset.from_json(str(source), cache_dir=tmp_path / "cache")
    assert "json" in str(table.data.schema.types)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "folder")
    for name in ("rows.parquet", "folder"):
        assert [row for _, row in read_rows(str(tmp_path / name), ())] == read_jsonl(source)


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({"prompt": "Use {nums} to make {Target}.", "needs_gold": True}, True),
        ({"prompt": "Use {nums} to make {target}."}, False),
        ({"prompt": "Use {nums}.", "needs_gold": True}, False),
        ({"prompt": "Read {meta}.", "answer_column": "meta.gold", "needs_gold": True}, True),
        ({"prompt": "Read {meta.go}.", "answer_column": "meta.gold", "needs_gold": True}, False),
    ],
    ids=str,
)
def test_a_prompt_that_shows_the_gold_answer_gets_a_warning(load, capsys, options, warned):
    load([{"nums": [2, 3, 4], "target": 10, "meta": {"go": "on", "gold": 1}}], **options)
    assert ("--prompt shows the column" in capsys.readouterr().out) == warned


@pytest.mark.parametrize(
    ("file", "groups", "seen", "shape"),
    [
        ("pair_function_call", True, "from 'function_call'", '[{"role": "user", "content": "2+2?"}]'),
        ("nested_question", False, "'stem'", '[{"role": "user", "content": "2+2?"}]'),
        ("scored_objects", True, "no column 'rewards'", '"completions": ["4", "5"], "rewards": [1, 0]}'),
    ],
)
def test_a_row_of_another_shape_is_shown_one_that_loads(load, file, groups, seen, shape):
    with pytest.raises(UserError) as caught:
        load(f"{INPUTS}/{file}.jsonl", groups=groups)
    assert seen in str(caught.value) and shape in str(caught.value) and ".0}" not in str(caught.value)


def test_the_rows_that_errors_show_do_load(load):
    assert [len(load([row], groups=True)) for row in EXAMPLES.values()] == [1, 1, 1]


CHOICE_PROMPT = {"prompt": "{question} {choices}"}


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("stray_quotes.tsv", {}, "line 2: a quote joins 4 lines that look like rows"),
        ("stray_byte.csv", {}, "line 5: .*Save the file as UTF-8"),
        ("python_messages.csv", {}, "line 2: .*Python's text"),
        ("python_pair.csv", {"groups": True}, "line 2: .*Python's text"),
        ("python_choices.csv", CHOICE_PROMPT, "line 2: .*Python's text"),
        ("one_prompt.jsonl", {}, "line 1: every row has this same prompt"),
        ("several_boxes.jsonl", {"needs_gold": True}, "dropped 1: .*boxes that differ"),
        ("pair_same_when_cut.jsonl", {"groups": True}, "dropped 3: the completions are the same in their first 20"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_by_name(load, file, options, message):
    with pytest.raises(UserError, match=f"(?s){file}.*{message}"):
        load(f"{INPUTS}/{file}", **options)


@pytest.mark.parametrize(
    ("file", "options", "golds"),
    [
        ("table_in_cell.csv", {}, ["7", "4", "6"]),
        ("number_choices.csv", CHOICE_PROMPT, ["C", "C"]),
        ("image_as_text.jsonl", {}, ["hello"]),
    ],
)
def test_a_file_that_was_easy_to_misread(load, file, options, golds):
    assert [gold for _, gold in load(f"{INPUTS}/{file}", **options)] == golds


def test_gold_answers_that_may_be_indices_or_texts_are_refused(load):
    with pytest.raises(UserError, match="line 1: every gold answer may be a choice's index or its text"):
        load([{"question": "1+1?", "choices": ["1", "2", "3"], "answer": "2"}], **CHOICE_PROMPT)


def test_the_answer_leaves_the_prompt_whatever_its_role_is_called(load):
    for role in ("model", "Assistant", "AI"):
        assert load([{"messages": [*ASK, {"role": role, "content": "4"}]}]) == [(OPENING, "4")]
    with pytest.raises(UserError, match="the last message has the role 'oracle'"):
        load([{"messages": [*ASK, {"role": "oracle", "content": "4"}]}])


@pytest.mark.parametrize(
    ("file", "question", "replies"),
    [
        ("repeats_prompt", "Question: Name a fruit.\nAnswer:", [" A pear.", " A brick."]),
        ("question_elsewhere", "name a fruit", ["<think>\nThat is a fruit.", "<think>\nAny word will do."]),
    ],
)
def test_a_pairs_prompt_is_its_question_and_is_not_trained_on(model, file, question, replies):
    tokenizer = Tokenizer(model(), chat_template=file != "repeats_prompt")
    group = load_groups(f"{INPUTS}/pair_{file}.jsonl", PromptFormat(tokenizer), 99)[0]
    assert as_messages(group[0].prompt.content)[0]["content"] == question
    assert [episode.text.partition("\n</think>")[0] for episode in group] == replies


def test_a_common_start_is_no_prompt_if_another_column_may_be(load):
    with pytest.raises(UserError, match="the prompt may be the column 'task', or the common prefix 'It is'"):
        load([{"task": "name a fruit", "chosen": "It is a", "rejected": "It is no"}], groups=True)


@pytest.mark.parametrize("chat_template", [True, False])
def test_a_typed_end_token_is_trained_once(load, chat_template):
    ((_, replies),) = load(f"{INPUTS}/pair_end_token.jsonl", groups=True, chat_template=chat_template)
    end = "<end>" if chat_template else "</s>"
    assert replies == [(f"a pear{end}", 1), (f"a brick{end}", 0)]


@pytest.mark.parametrize(("kl_coef", "kept"), [(0.0, "kept 1 groups, dropped 8"), (0.1, "kept 9 groups, dropped 0")])
def test_groups_without_a_gradient_are_dropped_unless_there_is_a_kl_term(light, tmp_path, capsys, kl_coef, kept):
    rows = [{"prompt": f"say {i % 9}", "completion": str(i), "reward": i} for i in range(10)]
    options = {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "kl_coef": kl_coef, "prompts_per_step": 1}
    run = train("gpo", **light("gpo", **options))
    assert kept in capsys.readouterr().out and (kl_coef or all(row["grad_norm"] for row in metrics(run)))


def test_a_transparent_image_is_seen_on_white(tmp_path):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    image.save(tmp_path / "a.png")
    (opened,) = open_images([str(tmp_path / "a.png")])
    assert [opened.getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), (0, 0, 0)]


def test_each_image_stands_where_its_mark_is(load, data):
    row = {"prompt": "left <image> right <image> end", "images": [data["text"].replace("text.jsonl", "0.png")] * 2}
    ((text, _),) = load([row], "qwen2_vl")
    assert re.search("user:left <vision>(<image>)+ right <vision>(<image>)+ end", text)
    with pytest.raises(UserError, match="<image> 1 times, for 2 images"):
        load([row | {"prompt": "one <image>"}], "qwen2_vl")


def test_a_class_label_is_its_name_and_a_text_among_mixed_types_stays_text(load, tmp_path):
    features = {"prompt": datasets.Value("string"), "answer": datasets.ClassLabel(names=["no", "yes"])}
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": -1}]
    table = datasets.Dataset.from_list(rows, datasets.Features(features))
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "a.parquet")
    for source in ("saved", "a.parquet"):
        assert [gold for _, gold in load(str(tmp_path / source), needs_gold=True)] == ["yes"]
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [{"prompt": "a", "answer": "007"}, {"prompt": "b", "answer": [1]}])
    datasets.Dataset.from_json(mixed, cache_dir=tmp_path / "cache").save_to_disk(tmp_path / "mixed")
    assert [row["answer"] for _, row in read_rows(str(tmp_path / "mixed"), ())] == ["007", [1]]


@pytest.mark.parametrize(
    ("rows", "listed", "gold"),
    [
        ([{"question": "fruit?", "choices": ["pear", "tin"], "answer": 0}], "pear", "A"),
        ([{"question": "pear or tin?", "Options": ["tin", "pear"], "answer": 1}], "tin", "B"),
        ([{"question": "fruit?", "choices": {"label": ["A", "B"], "text": ["tin", "fig"]}, "answer": "B"}], "fig", "B"),
        ([{"question": "fruit?", "option_a": "tin", "option_b": "fig", "answer": "B"}], "fig", "B"),
        ([{"question": "fruit?", "option1": "tin", "option2": "fig", "answer": "2"}], "fig", "2"),
        ([{"question": "fruit?", "A": "tin", "B": "fig", "answer": "fig"}], "fig", "fig"),
        (f"{INPUTS}/letter_columns.csv", "7", "D"),
    ],
    ids=range(7),
)
def test_choices_that_the_model_would_not_see_are_refused_with_a_prompt_that_shows_them(load, rows, listed, gold):
    with pytest.raises(UserError, match="the row has choices") as refusal:
        load(rows)
    template = re.search(r"--prompt \$'(.*?)'", str(refusal.value))[1].replace("\\n", "\n")
    ((text, found),) = load(rows, prompt=template)
    assert f". {listed}" in text and found == gold


def test_columns_that_only_look_like_choices_or_are_in_the_question_need_no_flag(load):
    assert load([{"question": "2+2?", "a": 7, "b": 9, "answer": "4"}]) == [(OPENING, "4")]
    assert load([{"question": "tin or fig?", "choices": ["tin", "fig"], "answer": "fig"}])[0][1] == "fig"


def test_completions_that_repeat_the_prompt_are_ambiguous_in_a_chat_unless_they_are_messages(load):
    row = {"prompt": "f:", "completions": ["f: a", "f: 0"], "rewards": [1, 0]}
    with pytest.raises(UserError, match="rows.jsonl: every completion begins with its prompt"):
        load([row], groups=True)
    assert load([row], groups=True, chat_template=False)[0][1][0] == (" a</s>", 1)
    row["completions"] = [*map(reply, row["completions"])]
    for chat_template, end in (True, "<end>"), (False, "</s>"):
        assert load([row], groups=True, chat_template=chat_template)[0][1][0] == (f"f: a{end}", 1)


def test_a_dialogue_needs_a_chat_template(load):
    with pytest.raises(UserError, match="line 1: the prompt is a dialogue"):
        load([{"prompt": ASK + reply("4") + ASK}], chat_template=False)
    assert load([{"prompt": ASK + reply("it is")}], chat_template=False) == [("<s>2+2?\nit is", "")]
