"""Terminal output. Control characters in text from users and models are escaped."""

import re
import sys

from tqdm import tqdm

from common import ranks

# Control characters, text direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def code_block(text: str) -> str:
    """A Markdown code block. It is indented, because the text could close a ``` fence."""
    return "\n".join("    " + line for line in printable(text).split("\n"))


def say(text: str) -> None:
    """Print on rank 0 only, above the progress bar."""
    if ranks.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
