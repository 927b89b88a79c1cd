"""Do the course from its own text, on several starting models, and check its outcomes: `python -m benchmark.course`.

The pages' bash blocks are run in order, with every `--seed 0` changed. A python block whose first line names a file is
added to that file, and a diff is applied. An outcome is a table row, about a command that ends with a comment
like `# A`.
"""

import re
import shlex
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from glob import glob
from pathlib import Path

import tyro

from benchmark.lib.command import launch
from benchmark.lib.curves import aligned, read_curves
from benchmark.lib.files import ROOT, new_scratch
from benchmark.lib.store import Results, StoreFlags, origin, publish
from benchmark.lib.sweep import Job, execute
from common.errors import require

PAGES = [ROOT / "docs/course.md", *sorted(ROOT.glob("docs/course/*.md"))]
OUTCOME = re.compile(
    r"""^\|\ (?P<run>[A-Z])\ \|\ `(?P<metric>\S+)`\ (?P<when>starts|peaks|ends)\ (?P<side>above|below)
    \ (?P<bound>-?\d+(\.\d+)?)(\ times\ (?P<other>[A-Z])'s)?\ \|""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass
class Args(StoreFlags):
    """Exits with 1 if an outcome does not hold."""

    seeds: int = 10  # how many
    first_seed: int = 10  # the bounds were chosen on lower ones


def course_text() -> str:
    return "".join(page.read_text() for page in PAGES)


def sections(text: str) -> list[str]:
    return re.split(r"^##+ (?=[A-Z])", text, flags=re.MULTILINE)


def commands(section: str) -> list[str]:
    """Without those that install the project or set up the shell."""
    lines = "".join(re.findall(r"```bash\n(.*?)```", section, re.DOTALL)).replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(("make ", "source ", "export "))]


def outcomes(section: str) -> dict[str, re.Match[str]]:
    title = section.partition("\n")[0].partition(":")[0]
    return {f"{title}, {row[0].strip('| ').replace(' |', ':')}": row for row in OUTCOME.finditer(section)}


def edit_files(section: str) -> None:
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", section, re.DOTALL):
        with (ROOT / name).open("a") as file:
            file.write(code)
    for diff, name in re.findall(r"```diff\n(--- a/(\S+).*?)```", section, re.DOTALL):
        subprocess.run(["patch", "--silent", "--no-backup-if-mismatch", ROOT / name], input=diff, text=True, check=True)


def series(words: list[str], printed: str) -> dict[str, list[float]]:
    """A full script's metrics are in its folder, and a sweep's are those of its worst seed at each step.

    The other programs print lines of names and numbers.
    """
    if "--output-dir" in words:
        folder = ROOT / words[words.index("--output-dir") + 1]
        runs = [*map(read_curves, folder.iterdir() if "benchmark.sweep" in words else [folder])]
        return {name: aligned(runs, name)[1].min(axis=0).tolist() for name in runs[0]}
    found = defaultdict(list)
    for name, value in re.findall(r"\b([a-z_]+) +(-?\d+\.\d+)", printed):
        found[name].append(float(value))
    return dict(found)


def do_section(section: str, logs: Path) -> dict[str, float]:
    """Returns the figure behind each outcome. Files are copied first, and edited before any program runs."""
    programs = [line for line in commands(section) if line.startswith(("python ", "torchrun "))]
    for line in commands(section):
        if line not in programs:
            subprocess.run(shlex.split(line), check=True, cwd=ROOT)
    edit_files(section)
    labelled = {}
    for line in programs:
        words = shlex.split(line.replace("torchrun ", "python -m torch.distributed.run "), comments=True)
        words = [x for word in words for x in (sorted(glob(word, root_dir=ROOT)) if word.endswith("*") else [word])]
        new_scratch(logs)
        execute(Job(line, [shlex.join(words)], logs, directory=ROOT))
        if label := re.search(r"# ([A-Z])$", line):
            labelled[label[1]] = words, (logs / "command-0.log").read_text()

    def figure(run: str, metric: str, when: str) -> float:
        values = series(*labelled[run])[metric]
        return {"starts": values[0], "peaks": max(values), "ends": values[-1]}[when]

    figures = {}
    for name, row in outcomes(section).items():
        figures[name] = figure(row["run"], row["metric"], row["when"])
        if row["other"]:
            figures[name] /= figure(row["other"], row["metric"], row["when"])
    return figures


def do_course(text: str, folder: Path, seed: int) -> dict[str, float]:
    """`folder` takes the place of runs/course."""
    require(shlex.quote(str(folder)) == str(folder), f"The course's commands cannot hold the path {folder}.")
    new_scratch(folder)
    text = text.replace("runs/course", str(folder)).replace("--seed 0", f"--seed {seed}")
    return {name: x for section in sections(text) for name, x in do_section(section, folder / "logs").items()}


def holds(outcome: re.Match[str], figure: float) -> bool:
    return figure > float(outcome["bound"]) if outcome["side"] == "above" else figure < float(outcome["bound"])


def main(args: Args) -> None:
    require(args.seeds > 0, "--seeds must be at least 1.")
    text, seeds = course_text(), range(args.first_seed, args.first_seed + args.seeds)
    results, folder = Results(args.results, "course"), ROOT / Args.results / "course"
    if not args.reprint:
        for seed in seeds:
            results.add(f"seed {seed}", origin(None), {"figures": do_course(text, folder / str(seed), seed)})
            print(f"Seed {seed}: done", flush=True)
    rows, failed = [], []
    for section in sections(text):
        for name, outcome in outcomes(section).items():
            figures = [results.stored(f"seed {seed}")["figures"][name] for seed in seeds]
            held = sum(holds(outcome, figure) for figure in figures)
            rows.append([name, f"{min(figures):.3g} to {max(figures):.3g}", f"{held} of {len(seeds)}"])
            if held < len(seeds):
                failed.append(name)
    publish(args.results, "course", ["Outcome", "Measured", "Holds on"], rows)
    if failed:
        sys.exit("These outcomes did not always hold:\n" + "\n".join(failed))


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
