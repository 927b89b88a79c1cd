"""Read rows from files and hub datasets. Each row comes with its location, for error messages."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import chardet

from common.chat.messages import is_shallow, normal
from common.console import say
from common.errors import UserError, brief, import_extra, require

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
MAX_TITLE_ROWS = 20
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
TOO_LONG = f"a row may have at most {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"a row may nest at most {MAX_DEPTH} levels deep"
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
ENCODINGS = (*UNICODE, "cp1252", "cp1251", "gb18030", "cp932")
NOT_TEXT = "this is not text in a known encoding. Save the file as UTF-8 JSONL or CSV"
NO_HEADER = "If that line is a row of data, the header is missing: add a first line that names the columns"

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]


def _lines(path: Path, limit: int = MAX_ROW_CHARS) -> Iterator[str]:
    """The file's lines. Gzip, the encoding and the line endings are detected."""
    data = path.read_bytes()
    opener: Any = open
    if data.startswith(b"\x1f\x8b"):
        data, opener = gzip.decompress(data), gzip.open
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    del data  # the file is read again by lines, so that its bytes and its rows are never both in memory
    require(encoding, f"{path}: {NOT_TEXT}.")
    if encoding not in UNICODE:
        say(f"{path} is not Unicode, so it is read as {encoding}. If its text looks wrong, save it as UTF-8.")
    with opener(path, "rt", encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            require(len(line) <= limit, f"{path}, line {number}: {TOO_LONG}.")
            require("\0" not in line, f"{path}, line {number}: {NOT_TEXT}.")
            yield line.lstrip("\ufeff").removesuffix("\x1a")


def _check_row(where: str, row: Any) -> tuple[str, Row]:
    require(isinstance(row, dict), f"{where}: a row must be an object with named columns, not {type(row).__name__}.")
    require(is_shallow(row, MAX_DEPTH), f"{where}: {TOO_DEEP}.")
    return where, row


def _jsonl(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        where = f"{path}, line {number}"
        if line.strip():
            try:
                row = json.loads(line)
            except RecursionError:
                raise UserError(f"{where}: {TOO_DEEP}.") from None
            except ValueError as error:
                cause = f", column {error.colno}: {error.msg}" if isinstance(error, JSONDecodeError) else f": {error}"
                raise UserError(f"{where}{cause}. Expected one JSON object a line, or a .json file.") from None
            yield _check_row(where, row)


def _json(path: Path, known: Collection[str]) -> Rows:
    """An array of rows, an object that wraps one, an object of columns, or rows one after another."""
    text = "".join(_lines(path, limit=2**40))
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
        where, row = _check_row(f"{path}, row {number}", {"prompt": row} if isinstance(row, str) else row)
        require(len(repr(row)) <= MAX_ROW_CHARS, f"{where}: {TOO_LONG}.")
        yield where, row


def _find_header(head: list[str], delimiters: str, known: Collection[str]) -> tuple[int, str]:
    """The header's line and delimiter. It is the line with the most known column names, or else the most cells."""

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        names = [
            normal(cell) for cell in next(csv.reader([head[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        ]
        hits = len({name for name in names if name in known})
        return hits, sum(map(bool, names)) if hits or len(max(names, key=len, default="")) < 30 else 0

    return max(((line, delimiter) for line in range(len(head)) for delimiter in delimiters), key=merit)


class _Commas:
    """Reads cells such as 1,5 in a table whose delimiter is not a comma."""

    def __init__(self, delimiter: str) -> None:
        self.are_decimal = delimiter == ";"  # spreadsheets write semicolons where the comma marks decimals
        self.seen: dict[str, str] = {}  # the latest cells like 1,5 and like 1.234, by their separator

    def read(self, cell: str, where: str) -> str:
        result = cell
        if re.fullmatch(r"-?\d+,\d+", cell):
            if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
                result = cell.replace(",", ".")
            elif self.are_decimal:
                fix = "Leave it out or use a point."
                raise UserError(f"{where}: the comma in {cell} may mark decimals or thousands. {fix}")
            if not self.are_decimal and "," not in self.seen:
                rule = "In this file, the comma in a cell such as 1,234 marks thousands, and any other marks decimals."
                say(f"Warning: {where}: {cell} is ambiguous, and is read as {result.replace(',', '')}. {rule}")
            self.seen[","] = cell
        elif re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
            self.seen["."] = cell
        if self.are_decimal and len(self.seen) == 2:
            fix = "Write it without the point, or with a decimal comma."
            raise UserError(f"{where}: {self.seen['.']} is ambiguous in a file that also has {self.seen[',']}. {fix}")
        return result


def _table(path: Path, delimiters: str, known: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(path)
    if not (head := list(islice(lines, MAX_TITLE_ROWS + 1))):
        return
    skip, delimiter = _find_header(head, delimiters, known)
    reader = csv.reader(chain(head[skip:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{path}, line {skip + 1}"
    try:
        header = [name.strip() for name in next(reader, [])]
        names = [normal(name) for name in header if name]
        require(
            len(set(names)) == len(names), f"{where}: the header names a column twice: {brief(header)}. {NO_HEADER}."
        )
        commas = _Commas(delimiter)
        while True:
            where = f"{path}, line {skip + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            fix = f"Put quotes around cells that contain {delimiter!r}."
            require(not any(cells[len(header) :]), f"{where}: {len(cells)} cells under {len(header)} columns. {fix}")
            if delimiter != ",":
                cells = [commas.read(cell, where) for cell in cells]
            cells += [""] * (len(header) - len(cells))
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"{error}. Look for a quote that is not closed or not doubled"
        raise UserError(f"{where}: {cause}.") from None


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores a column of mixed types as Arrow's JSON type, whose values are read as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _arrow(source: str, held_out: bool) -> Rows:
    """Parquet, or a data set from the hub or a folder, named as ID[:CONFIG[:SPLIT]]."""
    datasets = import_extra("datasets", "datasets", f"{source} is not a text file here, and Parquet or a hub data set")
    try:
        if Path(source).is_file():
            import pyarrow.parquet

            batches = pyarrow.parquet.ParquetFile(source).iter_batches(1024)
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
        rows = (_decoded(row, batch.schema) for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _check_row(f"{source}, row {number}", row)
    except UserError:
        raise
    except Exception as error:  # the hub, the network and Arrow each have errors of their own
        hint = "If it is meant to be a file, check the path. A hub data set is named as ID[:CONFIG[:SPLIT]]."
        raise UserError(f"Cannot read {source}: {' '.join(str(error).split())[:400]} {hint}") from None


def read_rows(source: str, known: Collection[str], held_out: bool = False) -> Rows:
    """`known` holds the normalized names of expected columns. They are used to find a table's header."""
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (*TEXT_FORMATS, ".parquet"):
        require(path.is_file(), f"The data file {source} does not exist.")
    if suffix not in TEXT_FORMATS:
        formats = ", ".join((*TEXT_FORMATS, ".parquet"))
        require(
            suffix == ".parquet" or not path.is_file(),
            f"{source}: unknown format. The name must end in one of {formats}.",
        )
        yield from _arrow(str(path) if path.exists() else source, held_out)
        return
    try:
        if suffix == ".txt":
            lines = enumerate(_lines(path), 1)
            yield from ((f"{path}, line {n}", {"prompt": line.rstrip()}) for n, line in lines if line.strip())
        elif suffix in (".csv", ".tsv"):
            yield from _table(path, ",;\t|" if suffix == ".csv" else "\t,;|", known)
        else:
            yield from _json(path, known) if suffix == ".json" else _jsonl(path)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Cannot read {source}: {brief(error)}.") from None
