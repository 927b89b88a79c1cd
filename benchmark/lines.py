"""Count the lines of the core and of each optional part: `python -m benchmark.lines`."""

from collections import Counter
from pathlib import Path

import tyro

from benchmark.lab.store import StoreFlags, publish
from benchmark.lib.files import ROOT

PARTS = {
    "core": "The core: every other file of `common/`",
    "fast": "`fast/`: speed",
    "agents": "`extras/agents/`: tools and environments",
    "answers": "`extras/answers/`: built-in rewards and tasks",
    "formats": "`extras/formats/`: tables and other data",
    "offline": "`extras/offline/`: gpo.py's data",
    "shared": "`extras/turns.py`, which `agents` and `offline` share",
}


def part_of(path: Path) -> str:
    top, *inside = path.relative_to(ROOT / "common").parts
    if top == "extras":
        return inside[0] if len(inside) > 1 else "shared"
    return "fast" if top == "fast" else "core"


def main(args: StoreFlags) -> None:
    """Blank lines and comments count. The table has the nearest hundred."""
    lines = Counter[str]()
    for path in (*ROOT.glob("common/**/*.py"), *ROOT.glob("common/**/*.c")):
        lines[part_of(path)] += len(path.read_text().splitlines())
    print(dict(lines), f"and {lines.total():,} in all")
    publish(args.results, "lines", ["Part", "Lines"], [[text, f"{round(lines[x], -2):,}"] for x, text in PARTS.items()])


if __name__ == "__main__":
    main(tyro.cli(StoreFlags))
