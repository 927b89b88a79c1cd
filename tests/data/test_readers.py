"""A file as people really save it gives the rows of a clean one, or a message that names the cause."""

import gzip
import json

import datasets
import pytest

from common.chat.messages import normal
from common.data import readers
from common.errors import UserError

ROWS = [{"question": 'Café: 1, "two";\n{3}?', "answer": "1.5"}, {"question": "Next", "answer": "7"}]
CSV = 'question,answer\n"Café: 1, ""two"";\n{3}?",1.5\nNext,7\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, content=None, held_out=False):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = readers.read_rows(str(path), {"question", "answer"}, held_out)
    return [{normal(name): value for name, value in row.items()} for _, row in rows]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=1, ensure_ascii=False))]
)
def test_encodings_line_ends_and_gzip(tmp_path, name, text, encoding, ending):
    content = text.replace("\n", ending).encode(encoding)
    assert read(tmp_path / name, content) == read(tmp_path / f"{name}.gz", gzip.compress(content)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.CSV", CSV.replace("question,answer", " Question , ANSWER ")),
        ("a.csv", "My questions, 2026 edition, final\n\n" + CSV),
        ("a.csv", "Question\n,\n" + CSV.replace("Next", ",\n\nNext") + ",\n\n"),
        ("a.csv", 'sep=;\nquestion;answer;\n"Café: 1, ""two"";\n{3}?";1,5;\nNext;7;\n'),
        ("a.tsv", CSV.replace("n,a", "n\ta").replace('",1', '"\t1').replace("t,7", "t\t7")),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n \n")),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
    ],
)
def test_layouts(tmp_path, name, text):
    assert read(tmp_path / name, text) == ROWS


@pytest.mark.parametrize(
    "text", ["é", "“a” – b… €5", "$$\\frac{1}{2}^{[]}_@#%&*€ £ ° ½", "答案是-5 🙂 ∑∫≤±×÷ \x1b[0m", "ÃƒÂ© Â"]
)
def test_odd_looking_text_is_read_as_it_is(tmp_path, text):
    for encoding in ("utf-8", "utf-16", "utf-16-le", "utf-16-be"):
        assert read(tmp_path / "a.txt", f"question {text}\n".encode(encoding)) == [{"prompt": f"question {text}"}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Combien coûte un café à Genève ?", "cp1252"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("小明有五个苹果，吃了两个，还剩几个？", "gb18030"),
        ("りんごが五つあります。残りはいくつですか。", "cp932"),
    ],
)
def test_a_code_page_is_refused_with_its_first_line(tmp_path, text, encoding):
    content = ("question\n" + "plain\n" * 9000 + f"{text}\n").encode(encoding)
    with pytest.raises(UserError, match='a.csv, line 9002: .*Save the file as UTF-8 ."CSV UTF-8" in Excel'):
        read(tmp_path / "a.csv", content)


def test_a_byte_order_mark_decides(tmp_path):
    assert read(tmp_path / "a.txt", "你好吗".encode("utf-16")) == [{"prompt": "你好吗"}]


def test_plain_text_is_a_prompt_a_line(tmp_path):
    assert read(tmp_path / "a.txt", "\ufeffone, {two}\r\n\r\nthree\u2028four") == [
        {"prompt": "one, {two}"},
        {"prompt": "three\u2028four"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": oops}\n', "a.jsonl, line 3, column 14"),
        ("a.jsonl", "[1]\n", "line 1: a row must be an object"),
        ("a.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}", "nest at most 64"),
        ("a.jsonl", "[" * 100_000, "nest at most 64"),
        ("a.json", "[" * 100_000, "nest at most 64"),
        ("a.json", '[{"a": 1},', "not valid JSON.*line 1"),
        ("a.csv", CSV + "one, two,3\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + '"open,3\nmore,4\n', "line 5.*quote"),
        ("a.csv", "question,Question\n1,2\n", "names a column twice"),
        ("a.csv", "question;answer\nx;1,234\n", "line 2: the comma in 1,234"),
        ("a.csv", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "line 1: this is not UTF-8"),
        ("a.txt", b"One question\nand another\0\n", "line 2: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "Cannot read"),
        ("a.xlsx", b"PK", "unknown format"),
        ("a.parquet", b"nothing", "Cannot read"),
    ],
    ids=lambda value: str(value)[:24],  # Workers must collect the same names, so no case may hold the time.
)
def test_errors_name_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_a_row_may_be_large_but_not_endless(tmp_path):
    assert len(read(tmp_path / "a.csv", "question\n" + "x" * 2**20)[0]["question"]) == 2**20
    with pytest.raises(UserError, match="line 1: a row may have at most"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(b"x" * (readers.MAX_ROW_CHARS + 2), 1))


def test_parquet_and_data_sets_with_configs_and_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "hub"
    folder.mkdir()
    for name, rows in (("one", ROWS), ("two", ROWS[1:])):
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{name}.parquet")
    files = {
        "main": {"train": "one", "test": "two"},
        "odd": {"first": "one", "second": "two"},
        "single": {"only": "two"},
    }
    configs = [
        {"config_name": c, "data_files": [{"split": s, "path": f"{f}.parquet"} for s, f in splits.items()]}
        for c, splits in files.items()
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(folder / "one.parquet") == read(f"{folder}:main") == ROWS
    assert read(f"{folder}:main", held_out=True) == read(f"{folder}:odd:second") == read(f"{folder}:single") == ROWS[1:]
    with pytest.raises(UserError, match="splits first, second"):
        read(f"{folder}:odd")
    with pytest.raises(UserError, match="main"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "message"), [("a.csv.gz", "a row may have at most"), ("a.json.gz", "Save it as JSONL")]
)
def test_an_endless_line_is_refused_before_it_is_read_to_its_end(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr("common.extras.formats.files.MAX_JSON_CHARS", 2**25)
    with pytest.raises(UserError, match=message):  # a reader that got to the end would complain of the garbage there
        read(tmp_path / name, gzip.compress(b"x" * 2**20) * 64 + b"garbage")
