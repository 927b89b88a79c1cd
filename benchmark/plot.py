"""A plot and tables of any runs: `python -m benchmark.plot runs/*`. Runs that differ only in the seed are one arm."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from benchmark.lib.arms import Arm, read_arms
from benchmark.lib.command import launch
from benchmark.lib.curves import aligned
from benchmark.lib.files import markdown, replacing, require_free
from common.console import printable, say
from common.errors import brief, require
from common.run.offline import is_offline

try:
    from benchmark.lib.charts import COLOURS, PALETTE, Line, Panel, digits_for, draw, write_csv
    from benchmark.lib.intervals import FEWEST_SEEDS, TOO_FEW, margin, with_margin
except ModuleNotFoundError as error:
    raise SystemExit(f"error: benchmark.plot needs the `plot` extra ({error}): pip install matplotlib scipy") from None

ONLINE_METRICS = ("eval/reward/mean", "reward/mean", "length/mean")
OFFLINE_METRICS = ("eval/reward/mean", "eval/loss", "loss")  # the first comes from benchmark.evaluate
MOST_ARMS, LONGEST_LABEL = 2 * len(PALETTE), 40
MARGIN = """± is half of Student's 95% interval for the mean over seeds. Each seed's value is in the order of the seeds.
The mean over the run leaves out step 0.
"""


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    metrics: tuple[str, ...] = ()  # a panel for each that a run has; by default rewards and length, or an offline loss
    baseline: str | None = None  # the arm to subtract, by its label, script or folder; by default the first
    labels: tuple[str, ...] = ()  # a name for each arm, in the order of the tables
    against: Literal["steps", "time"] = "steps"  # time counts the training steps, and not the evaluations
    ignore: tuple[str, ...] = ()  # pool runs that differ in these flags too, such as model; `code` ignores edits
    output: Path = Path("runs.png")  # .png, .svg or .pdf; the tables go beside it, as .md and .csv


def as_text(label: str) -> str:
    """A label holds users' flags, so Markdown must not read it."""
    return "`" + " ".join(printable(label).split()).replace("`", "'").replace("|", "\\|") + "`"


def initials(flag: str) -> str:
    return "".join(word[0] for word in flag.split("_"))


def short_labels(arms: Sequence[Arm]) -> list[str]:
    """If a label is too long, flags become initials, as in lr=1e-05. Arms that then look alike are numbered."""
    short = [arm.label for arm in arms]
    if max(map(len, short)) > LONGEST_LABEL:
        short = [re.sub(r"\b[a-z]+(_[a-z]+)+(?==)", lambda flag: initials(flag[0]), label) for label in short]
    short = [textwrap.shorten(label, LONGEST_LABEL, placeholder=" …") for label in short]
    return [label if short.count(label) == 1 else f"{label} {i}" for i, label in enumerate(short, 1)]


def lines_of(arms: Sequence[Arm], labels: Sequence[str]) -> list[Line]:
    """The first arm of one of our scripts has that script's colour."""
    own, others = dict(COLOURS), ((colour, style) for style in ("-", "--") for colour in PALETTE)
    lines = []
    for arm, label in zip(arms, labels, strict=True):
        look = (own.pop(arm.script), "-") if arm.script in own else next(others)
        lines.append(Line(label, [arm.seeds[seed].curves for seed in sorted(arm.seeds)], *look))
    return lines


def summary(lines: Sequence[Line], metric: str) -> str:
    """At the steps that all of an arm's seeds reached."""
    rows = []
    for line in lines:
        steps, values = aligned(line.runs, metric)
        if steps:
            digits, trained = digits_for(values), values[:, 1:] if steps[0] == 0 and steps[1:] else values
            first, last, mean = (with_margin(x, digits) for x in (values[:, 0], values[:, -1], trained.mean(axis=1)))
            each = ", ".join(f"{value:z.{digits}f}" for value in values[:, -1])
            rows.append([as_text(line.label), len(values), f"{steps[0]} to {steps[-1]}", first, last, each, mean])
    return markdown([as_text(metric), "Seeds", "Steps", "First", "Last", "Each seed's last", "Mean over the run"], rows)


def difference(arm: Arm, baseline: Arm, metric: str) -> str:
    """Paired by seed, at the last step that all those runs have."""
    seeds = sorted(arm.seeds.keys() & baseline.seeds.keys())
    if len(seeds) < FEWEST_SEEDS:
        return TOO_FEW
    steps, values = aligned([x.seeds[seed].curves for x in (arm, baseline) for seed in seeds], metric)
    if not steps:
        return "no step in common"
    paired = values[: len(seeds), -1] - values[len(seeds) :, -1]
    mean, half, shown = paired.mean(), margin(paired), f"+z.{max(digits_for(values), 3)}f"
    return f"{mean:{shown}} ({mean - half:{shown}} to {mean + half:{shown}}) at step {steps[-1]}"


def choose_baseline(arms: Sequence[Arm], labels: Sequence[str], name: str | None) -> int:
    """Of a script's several arms, the first."""
    if name is None:
        return 0
    chosen = [i for i, arm in enumerate(arms) if name in (labels[i], arm.label) or Path(name).resolve() in arm.folders]
    chosen += [i for i, arm in enumerate(arms) if arm.script == name.removesuffix(".py")]
    require(chosen, f"--baseline {name} is not one of the runs' scripts or folders, or of {labels}.")
    return chosen[0]


def main(args: Args) -> None:
    require(args.output.suffix in (".png", ".svg", ".pdf"), "--output must end with .png, .svg or .pdf.")
    text_file, csv_file = args.output.with_suffix(".md"), args.output.with_suffix(".csv")
    require_free(args.output, text_file, csv_file)
    arms, notes = read_arms(args.folders, [name.replace("-", "_") for name in args.ignore])
    fix = "Name fewer folders in each of several plots, or pool runs with --ignore."
    require(len(arms) <= MOST_ARMS, f"These runs are {len(arms)} arms, and a plot has room for {MOST_ARMS}. {fix}")
    labels = [*map(printable, args.labels)] or short_labels(arms)
    wanted = f"--labels needs {len(arms)} different names, for {short_labels(arms)}."
    require(len({*labels}) == len(labels) == len(arms), wanted)
    notes += [f"{label} is {arm.label}" for label, arm in zip(labels, arms, strict=True) if label != arm.label]
    baseline, lines = choose_baseline(arms, labels, args.baseline), lines_of(arms, labels)
    offline = all(is_offline(run.config) for arm in arms for run in arm.seeds.values())
    args = replace(args, metrics=args.metrics or (OFFLINE_METRICS if offline else ONLINE_METRICS))
    found = [name for name in args.metrics if any(aligned(line.runs, name)[0] for line in lines)]
    require(found, f"No run has any of {brief(args.metrics)}. A run's metrics.jsonl has the names.")
    notes += [f"No run has {name}." for name in args.metrics if name not in found]

    against = {"steps": ("step", "Steps"), "time": ("minutes", "Minutes of training")}[args.against]
    draw([Panel(lines, name, name, against) for name in found], args.output)
    write_csv(lines, found, csv_file)
    parts = [*(summary(lines, name) for name in found), MARGIN, *(as_text(note) + "\n" for note in notes)]
    if len(arms) > 1:
        rows = [
            [as_text(labels[i]), len(arm.seeds.keys() & arms[baseline].seeds.keys())]
            + [difference(arm, arms[baseline], name) for name in found]
            for i, arm in enumerate(arms)
            if i != baseline
        ]
        parts.append(f"Each arm minus {as_text(labels[baseline])}, paired by seed, with the 95% interval:\n")
        parts.append(markdown(["Run", "Pairs", *found], rows))
    with replacing(text_file):
        text_file.write_text("\n".join(parts), encoding="utf-8")
    say("\n".join([f"Wrote {args.output}, {text_file} and {csv_file}.\n", *parts]))


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
