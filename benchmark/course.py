"""Do the course from its own text, on several starting models, and check its outcomes: `python -m benchmark.course`.

The pages' bash blocks are run in order, with every `--seed 0` changed. A python block whose first line names a file is
added to that file, and a diff is applied. lab/outcomes.toml has the outcomes.
"""

import re
import shlex
import subprocess
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.lab.store import Results, StoreFlags, origin, publish
from benchmark.lib.command import launch
from benchmark.lib.curves import read_curves
from benchmark.lib.files import ROOT, new_scratch
from benchmark.lib.sweep import Job, execute
from common.errors import require

PAGES = [ROOT / "docs/course.md", *sorted(ROOT.glob("docs/course/*.md"))]
PROGRAMS = ("python ", "torchrun ")
OUTCOMES: dict[str, list[str]] = tomllib.loads((ROOT / "benchmark/lab/outcomes.toml").read_text())
OUTCOME = re.compile(
    r"""(?P<run>[A-Z]):\ `(?P<metric>\S+)`\ (?P<when>starts|peaks|ends)\ (?P<side>above|below)
    \ (?P<bound>-?\d+(\.\d+)?)(\ times\ (?P<other>[A-Z])'s)?""",
    re.VERBOSE,
)


@dataclass
class Args(StoreFlags):
    """Exits with 1 if an outcome does not hold."""

    seeds: int = 10  # how many
    first_seed: int = 10  # the bounds were chosen on lower ones
    only: str | None = None  # the one section to run after the set-up, such as "Exercise 6"


def course_text() -> str:
    return "".join(page.read_text() for page in PAGES)


def sections(text: str) -> list[str]:
    return re.split(r"^##+ (?=[A-Z])", text, flags=re.MULTILINE)


def commands(section: str) -> list[str]:
    """Without those that install the project or set up the shell."""
    lines = "".join(re.findall(r"```bash\n(.*?)```", section, re.DOTALL)).replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(("make ", "source ", "export "))]


def title(section: str) -> str:
    return section.partition("\n")[0].partition(":")[0]


def parsed(outcome: str) -> re.Match[str]:
    match = OUTCOME.fullmatch(outcome)
    assert match, outcome
    return match


def edit_files(section: str) -> None:
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", section, re.DOTALL):
        with (ROOT / name).open("a") as file:
            file.write(code)
    for diff, name in re.findall(r"```diff\n(--- a/(\S+).*?)```", section, re.DOTALL):
        subprocess.run(["patch", "--silent", "--no-backup-if-mismatch", ROOT / name], input=diff, text=True, check=True)


def series(words: list[str], printed: str) -> dict[str, list[float]]:
    """A full script's metrics are in its folder. The other programs print lines of names and numbers."""
    if "--output-dir" in words:
        curves = read_curves(ROOT / words[words.index("--output-dir") + 1])
        return {name: [value for _, value in curve] for name, curve in curves.items()}
    found = defaultdict(list)
    for name, value in re.findall(r"\b([a-z_]+) +(-?\d+\.\d+)", printed):
        found[name].append(float(value))
    return dict(found)


def prepare_files(section: str) -> None:
    """Files are copied first, and edited before any program runs."""
    for line in commands(section):
        if not line.startswith(PROGRAMS):
            subprocess.run(shlex.split(line), check=True, cwd=ROOT)
    edit_files(section)


def run_programs(section: str, logs: Path) -> dict[str, float]:
    """Returns the figure behind each outcome."""
    labelled = {}
    for line in (line for line in commands(section) if line.startswith(PROGRAMS)):
        words = shlex.split(line.replace("torchrun ", "python -m torch.distributed.run "), comments=True)
        new_scratch(logs)
        execute(Job(line, [shlex.join(words)], logs, directory=ROOT))
        if label := re.search(r"# ([A-Z])$", line):
            labelled[label[1]] = words, (logs / "command-0.log").read_text()

    def figure(run: str, metric: str, when: str) -> float:
        values = series(*labelled[run])[metric]
        return {"starts": values[0], "peaks": max(values), "ends": values[-1]}[when]

    figures = {}
    for name in OUTCOMES.get(title(section), ()):
        row = parsed(name)
        figures[name] = figure(row["run"], row["metric"], row["when"])
        if row["other"]:
            figures[name] /= figure(row["other"], row["metric"], row["when"])
    return figures


def do_course(text: str, folder: Path, seed: int, only: str | None = None) -> dict[str, dict[str, float]]:
    """The figures of each section that has outcomes. `folder` takes the place of runs/course."""
    require(shlex.quote(str(folder)) == str(folder), f"The course's commands cannot hold the path {folder}.")
    new_scratch(folder)
    figures = {}
    for section in sections(text.replace("runs/course", str(folder)).replace("--seed 0", f"--seed {seed}")):
        prepare_files(section)
        if only is None or title(section) in ("Set up", only):
            figures[title(section)] = run_programs(section, folder / "logs")
    return {name: found for name, found in figures.items() if found}


def holds(outcome: str, figure: float) -> bool:
    row = parsed(outcome)
    return figure > float(row["bound"]) if row["side"] == "above" else figure < float(row["bound"])


def main(args: Args) -> None:
    require(args.seeds > 0, "--seeds must be at least 1.")
    require(args.only in (None, *OUTCOMES), f"--only takes one of: {', '.join(OUTCOMES)}.")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    results, folder = Results(args.results, "course"), ROOT / Args.results / "course"
    if not args.reprint:
        for seed in seeds:
            for name, figures in do_course(course_text(), folder / str(seed), seed, args.only).items():
                results.add(f"{name}, seed {seed}", origin(None), {"figures": figures})
            print(f"Seed {seed}: done", flush=True)
    rows, failed = [], []
    for name in [args.only] if args.only else OUTCOMES:
        for outcome in OUTCOMES[name]:
            found = [results.stored(f"{name}, seed {seed}")["figures"][outcome] for seed in seeds]
            held = sum(holds(outcome, figure) for figure in found)
            rows.append([f"{name}, {outcome}", f"{min(found):.3g} to {max(found):.3g}", f"{held} of {len(seeds)}"])
            if held < len(seeds):
                failed.append(f"{name}, {outcome}")
    publish(args.results, "course", ["Outcome", "Measured", "Holds on"], rows)
    if failed:
        sys.exit("These outcomes did not always hold:\n" + "\n".join(failed))


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
