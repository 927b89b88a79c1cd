"""Build a command line, and turn a command's failure into one message."""

import sys
from collections.abc import Callable
from typing import Any

from common.console import printable
from common.errors import UserError


def flags(**values: object) -> list[str]:
    """Keyword arguments as a command line."""
    words = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def launch(main: Callable[[Any], None], args: Any) -> None:
    """An error exits with 2, because 1 means that a check or a comparison has failed."""
    try:
        main(args)
    except UserError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. The runs that ended are kept.", file=sys.stderr)
        sys.exit(130)
