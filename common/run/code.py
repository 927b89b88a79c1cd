"""Find the code that makes a run: the file that was launched, and the local modules that a file imports."""

import ast
import hashlib
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from itertools import accumulate, product
from pathlib import Path

COMMON = Path(__file__).parents[1]
NOT_LOCAL = ("common", "torch", "transformers", "peft", "trl")  # even if they are installed from their sources


def digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def file_hashes(path: Path) -> list[str]:
    """Of a file, or of each file in a folder."""
    hashes = []
    for each in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
        with suppress(OSError), each.open("rb") as file:  # whoever reads the file reports that
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest()[:12])
    return hashes


@cache
def common_digest() -> str:
    return digest(*(path.read_bytes() for pattern in ("*.py", "*.c") for path in sorted(COMMON.rglob(pattern))))


def launched(script: Path) -> Path:
    """The program's own file, which may be a fork that imports `script`. In a notebook or a test, it is `script`."""
    main = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_tool = {"site-packages", "dist-packages"} & {*main.parts} or main.is_relative_to(sysconfig.get_path("stdlib"))
    return main if main.suffix == ".py" and main.is_file() and not is_tool else script


@cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each import's leading dots and dotted name. Imports inside functions count, though they may not have run yet."""
    found = []
    with suppress(SyntaxError):  # Python reports it when the file is imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return found


def local_modules(file: Path, module: str = "") -> dict[str, Path]:
    """The files that `file` imports, directly or not, by their paths from the import root. Libraries are left out.

    With `module`, it is as if `file` imported only that.
    """
    file = file.absolute()
    folders = [folder.absolute() for folder in (file.parent, *map(Path, sys.path))]
    roots = [
        x for x in folders if not x.is_relative_to(sysconfig.get_path("stdlib")) and not any(x.glob("*.dist-info"))
    ]
    found = {file: ""}
    waiting = [(file, dots, name) for dots, name in ([(0, module)] if module else _imports(file.read_bytes()))]
    while waiting:
        importer, dots, name = waiting.pop()
        if not dots and name.partition(".")[0] in NOT_LOCAL:
            continue
        package = Path(*Path(found[importer]).parents[dots - 1 : dots])  # empty, unless the import is relative
        for part in accumulate(name.split("."), "{}/{}".format):  # a, a/b, a/b/c
            places = product(importer.parents[dots - 1 : dots] or roots, (f"{part}.py", f"{part}/__init__.py"))
            root, relative = next((place for place in places if Path(*place).is_file()), (None, ""))
            if root and (path := root / relative) not in found:
                found[path] = str(package / relative)
                waiting += [(path, *imported) for imported in _imports(path.read_bytes())]
    return {name: path for path, name in found.items() if name}
