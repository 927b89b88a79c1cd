"""Read rows from tables, JSON, text, Parquet and hub data sets. A new kind goes in `SUFFIXES` and `read_rows`."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from common.chat.messages import normal
from common.console import say
from common.data.readers import MAX_ROW_CHARS, NO_HEADER, TOO_DEEP, TOO_LONG, Row, Rows, check_row, lines_of, suffix_of
from common.errors import UserError, brief, import_extra, require

MAX_JSON_CHARS = 2**30
MAX_TITLE_ROWS = 20
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
COMMA_NUMBER = r"-?\d+,\d+"
AMBIGUOUS_COMMA = "the comma in {} may mark decimals, thousands or a list. Leave it out, use a point, or add a space"
USE_CSV = "Save the file as CSV or JSONL, where quotes have one meaning"


def _json(path: Path, known: Collection[str]) -> Rows:
    """An array of rows, an object that wraps one, an object of columns, or rows one after another."""
    parts, size = [], 0
    for line in lines_of(path, split_long=True):
        parts.append(line)
        size += len(line)
        require(size <= MAX_JSON_CHARS, f"{path} has over {MAX_JSON_CHARS:,} characters. Save it as JSONL.")
    text = "".join(parts)
    del parts
    values: list[Any] = []
    end, decoder, blank = 0, json.JSONDecoder(), re.compile(r"\s*")
    try:
        while (start := blank.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            values.append(value)
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    del text
    if len(values) == 1 and isinstance(only := values[0], list):
        values = only
    elif len(values) == 1 and isinstance(only, dict):
        tables = [
            v for v in only.values() if isinstance(v, list) and v and isinstance(v[0], dict) and "role" not in v[0]
        ]
        columns = all(isinstance(v, list) and v and not isinstance(v[0], dict) for v in only.values())
        if columns and len({len(v) for v in only.values()}) == 1 and any(normal(name) in known for name in only):
            values = [dict(zip(only, cells, strict=True)) for cells in zip(*only.values(), strict=True)]
        elif len(tables) == 1:
            values = tables[0]
    for number, row in enumerate(values, 1):
        where, row = check_row(f"{path}, row {number}", {"prompt": row} if isinstance(row, str) else row)
        require(len(repr(row)) <= MAX_ROW_CHARS, f"{where}: {TOO_LONG}.")
        yield where, row


class _Candidate(NamedTuple):
    """A row of a table's first lines, split by one delimiter."""

    line: int
    delimiter: str
    names: set[str]
    known: int  # how many of its names are known columns


def _find_header(head: list[str], delimiters: str, known: Collection[str]) -> _Candidate:
    """The first row with a known column name, or else the row with the most cells that are short enough for names."""
    rows = []
    for delimiter in delimiters:
        reader, line = csv.reader(head, delimiter=delimiter, skipinitialspace=True), 0
        for cells in reader:
            names = {normal(cell) for cell in cells} - {""}
            rows.append(_Candidate(line, delimiter, names, sum(name in known for name in names)))
            line = reader.line_num
    named = sorted((row for row in rows if row.known), key=lambda row: (row.line, -row.known, -len(row.names)))
    if not named:
        return max(rows, key=lambda row: (all(len(name) < 30 for name in row.names) * len(row.names), -row.line))
    if len(named[0].names) == 1:  # perhaps only a title, such as "Question"
        return next((row for row in named if row.known > 1), named[0])
    return named[0]


class _Commas:
    """Reads cells such as 1,5 in a table with semicolons, which spreadsheets write where the comma marks decimals."""

    def __init__(self) -> None:
        self.seen: dict[str, str] = {}  # the latest cells like 1,5 and like 1.234, by their separator

    def read(self, cell: str, where: str) -> str:
        if re.fullmatch(COMMA_NUMBER, cell):
            require(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell), f"{where}: {AMBIGUOUS_COMMA.format(cell)}.")
            self.seen[","], cell = cell, cell.replace(",", ".")
        elif re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
            self.seen["."] = cell
        if len(self.seen) == 2:
            fix = "Write it without the point, or with a decimal comma."
            raise UserError(f"{where}: {self.seen['.']} is ambiguous in a file that also has {self.seen[',']}. {fix}")
        return cell


def _table(path: Path, delimiters: str, known: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = lines_of(path)
    if not (head := list(islice(lines, MAX_TITLE_ROWS + 1))):
        return
    skip, delimiter, *_ = _find_header(head, delimiters, known)
    lines, raw_lines = tee(chain(head[skip:], lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{path}, line {skip + 1}"
    try:
        header = [name.strip() for name in next(reader, [])]
        names = [normal(name) for name in header if name]
        require(
            len(set(names)) == len(names), f"{where}: the header names a column twice: {brief(header)}. {NO_HEADER}."
        )
        commas, done = _Commas(), len([*islice(raw_lines, reader.line_num)])
        while True:
            where = f"{path}, line {skip + done + 1}"
            if (cells := next(reader, None)) is None:
                return
            own_lines, done = [*islice(raw_lines, reader.line_num - done)], reader.line_num
            # Many programs write tabs and no quotes. A quote at the start of a text then merges the next rows.
            if delimiter == "\t" and own_lines[1:] and len(header) > 1:
                like_rows = all(line.count("\t") == len(header) - 1 for line in own_lines if line.strip())
                require(not like_rows, f"{where}: a quote joins {len(own_lines)} lines that look like rows. {USE_CSV}.")
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            fix = f"Put quotes around cells that contain {delimiter!r}."
            require(not any(cells[len(header) :]), f"{where}: {len(cells)} cells under {len(header)} columns. {fix}")
            cells += [""] * (len(header) - len(cells))
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            for name, cell in row.items():
                if delimiter == ";":
                    row[name] = commas.read(cell, where)
                elif delimiter != "," and normal(name) in known:
                    require(not re.fullmatch(COMMA_NUMBER, cell), f"{where}: {AMBIGUOUS_COMMA.format(cell)}.")
            yield where, row
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"{error}. Look for a quote that is not closed or not doubled"
        raise UserError(f"{where}: {cause}.") from None


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores a column of mixed types as Arrow's JSON type, whose values are read as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):  # a text such as 007 is stored as it is
            return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _batch_rows(batch: Any, features: dict[str, Any], gold: Collection[str]) -> Iterator[Row]:
    """A gold answer that is a ClassLabel is stored as its number, and becomes its name. -1 means that there is none."""
    labels = {
        column: kind.names for column, kind in features.items() if normal(column) in gold and hasattr(kind, "names")
    }
    for row in batch.to_pylist():
        named = {column: dict(enumerate(names)).get(row[column]) for column, names in labels.items()}
        yield _decoded(row, batch.schema) | named


def _arrow(source: str, held_out: bool, gold: Collection[str]) -> Rows:
    """Parquet, or a data set from the hub or a folder, named as ID[:CONFIG[:SPLIT]]."""
    datasets = import_extra("datasets", "datasets", f"{source} is not a text file here, and Parquet or a hub data set")
    try:
        if Path(source).is_file():
            import pyarrow.parquet

            file = pyarrow.parquet.ParquetFile(source)
            batches, features = file.iter_batches(1024), datasets.Features.from_arrow_schema(file.schema_arrow)
        else:
            name, config, split = (*source.split(":"), "", "")[:3]
            saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
            splits = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config or None)
            splits = splits if isinstance(splits, dict) else {split or "train": splits}
            usual = [split] if split else ["test", "validation"] if held_out else ["train"]
            split = next(
                (s for s in usual if s in splits), next(iter(splits)) if len(splits) == 1 and not split else ""
            )
            require(split, f"{source} has the splits {', '.join(splits)}. Choose one as {name}:{config}:SPLIT.")
            say(f"{source}: reading the split {split}.")
            batches = splits[split].with_format("arrow").iter(1024)  # leaves images as bytes
            features = splits[split].features
        rows = (row for batch in batches for row in _batch_rows(batch, features, gold))
        for number, row in enumerate(rows, 1):
            yield check_row(f"{source}, row {number}", row)
    except UserError:
        raise
    except Exception as error:  # the hub, the network and Arrow each have errors of their own
        hint = "If it is meant to be a file, check the path. A hub data set is named as ID[:CONFIG[:SPLIT]]."
        raise UserError(f"Cannot read {source}: {' '.join(str(error).split())[:400]} {hint}") from None


def read_rows(source: str, known: Collection[str], held_out: bool, gold: Collection[str]) -> Rows:
    path = Path(source).expanduser()
    suffix = suffix_of(path)
    if suffix in SUFFIXES:
        require(path.is_file(), f"The data file {source} does not exist.")
    else:
        require(not path.is_file(), f"{source}: unknown format. The name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".txt":
        lines = enumerate(lines_of(path), 1)
        return ((f"{path}, line {n}", {"prompt": line.rstrip()}) for n, line in lines if line.strip())
    if suffix in (".csv", ".tsv"):
        return _table(path, ",;\t|" if suffix == ".csv" else "\t,;|", known)
    if suffix == ".json":
        return _json(path, known)
    return _arrow(str(path) if path.exists() else source, held_out, gold)
