"""Read rows from JSONL, each with its location for error messages. Other sources go to extras/formats."""

import codecs
import gzip
import json
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from common import parts
from common.chat.messages import is_shallow
from common.errors import UserError, brief, require

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
TOO_LONG = f"a row may have at most {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"a row may nest at most {MAX_DEPTH} levels deep"
NOT_TEXT = 'this is not UTF-8, UTF-16 or UTF-32 text. Save the file as UTF-8 ("CSV UTF-8" in Excel)'
NO_HEADER = "If that line is a row of data, the header is missing: add a first line that names the columns"

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]


# Bytes that do not decode become a NUL, so that the error about a NUL names their line.
codecs.register_error("as_nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def lines_of(path: Path, split_long: bool = False) -> Iterator[str]:
    """The lines of a file that may be gzipped. A line that is too long for a row is refused, or else split."""
    with path.open("rb") as raw:
        opener: Any = gzip.open if raw.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with opener(path, "rt", encoding=encoding, errors="as_nul") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
            require("\0" not in line, f"{path}, line {number}: {NOT_TEXT}.")
            require(split_long or len(line) <= MAX_ROW_CHARS, f"{path}, line {number}: {TOO_LONG}.")
            yield line.lstrip("\ufeff").removesuffix("\x1a")


def check_row(where: str, row: Any) -> tuple[str, Row]:
    require(isinstance(row, dict), f"{where}: a row must be an object with named columns, not {type(row).__name__}.")
    require(is_shallow(row, MAX_DEPTH), f"{where}: {TOO_DEEP}.")
    return where, row


def _jsonl(path: Path) -> Rows:
    for number, line in enumerate(lines_of(path), 1):
        where = f"{path}, line {number}"
        if line.strip():
            try:
                row = json.loads(line)
            except RecursionError:
                raise UserError(f"{where}: {TOO_DEEP}.") from None
            except ValueError as error:
                cause = f", column {error.colno}: {error.msg}" if isinstance(error, JSONDecodeError) else f": {error}"
                raise UserError(f"{where}{cause}. Expected one JSON object a line, or a .json file.") from None
            yield check_row(where, row)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(source: str, known: Collection[str], held_out: bool = False, gold: Collection[str] = ()) -> Rows:
    """`known` has the normalized names of expected columns, to find a table's header. `gold` has those of answers."""
    path = Path(source).expanduser()
    try:
        if suffix_of(path) in (".jsonl", ".ndjson"):
            require(path.is_file(), f"The data file {source} does not exist.")
            yield from _jsonl(path)
        else:
            yield from parts.formats().read_rows(source, known, held_out, gold)
    except MemoryError:
        raise UserError(f"{source} does not fit in memory.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {source}: {brief(error)}.") from None
