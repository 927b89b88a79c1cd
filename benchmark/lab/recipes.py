"""Make a fork from one of examples/recipes, with `patch`, as a user would."""

import subprocess
from pathlib import Path

from benchmark.lib.files import ROOT

RECIPES = {path.stem: path for path in sorted(ROOT.glob("examples/recipes/*.diff"))}


def write_recipe(name: str, path: Path) -> None:
    words = ["patch", "--silent", "-p1", "--output", str(path.resolve()), "--input", str(RECIPES[name])]
    subprocess.run(words, cwd=ROOT, check=True)
