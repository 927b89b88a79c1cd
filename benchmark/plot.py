"""A plot and tables of any runs: `python -m benchmark.plot runs/*`. Runs that differ only in the seed are one arm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from benchmark.lib.arms import Arm, read_arms
from benchmark.lib.command import launch
from benchmark.lib.curves import aligned
from benchmark.lib.files import replacing, require_free
from benchmark.lib.store import markdown
from common.console import printable, say
from common.errors import brief, require
from common.run.offline import is_offline

try:
    from benchmark.lib.charts import Line, Panel, change, draw, write_csv
    from benchmark.lib.intervals import FEWEST_SEEDS, TOO_FEW, margin
except ModuleNotFoundError as error:
    raise SystemExit(f"error: benchmark.plot needs the `plot` extra ({error}): pip install matplotlib scipy") from None

ONLINE_METRICS = ("eval/reward/mean", "reward/mean", "length/mean")
OFFLINE_METRICS = ("eval/reward/mean", "eval/loss", "loss")  # the first comes from benchmark.evaluate


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    metrics: tuple[str, ...] = ()  # a panel for each that a run has; by default rewards and length, or an offline loss
    baseline: str | None = None  # the arm to subtract, by its label or one of its folders; by default the first
    against: Literal["steps", "time"] = "steps"  # time counts the training steps, and not the evaluations
    ignore: tuple[str, ...] = ()  # pool runs that differ in these flags too, such as model; `code` ignores edits
    output: Path = Path("runs.png")  # .png, .svg or .pdf; the tables go beside it, as .md and .csv


def as_text(label: str) -> str:
    """A label holds users' flags, so Markdown must not read it."""
    return "`" + " ".join(printable(label).split()).replace("`", "'").replace("|", "\\|") + "`"


def result(line: Line, metric: str) -> str:
    steps, _ = aligned(line.runs, metric)
    return f"{change(line.runs, metric)} at step {steps[-1]}" if steps else ""


def difference(arm: Arm, baseline: Arm, metric: str) -> str:
    """Paired by seed, at the last step that all those runs have."""
    seeds = sorted(arm.seeds.keys() & baseline.seeds.keys())
    if len(seeds) < FEWEST_SEEDS:
        return TOO_FEW
    steps, values = aligned([x.seeds[seed].curves for x in (arm, baseline) for seed in seeds], metric)
    if not steps:
        return "no step in common"
    paired = values[: len(seeds), -1] - values[len(seeds) :, -1]
    mean, half = paired.mean(), margin(paired)
    return f"{mean:+z.3f} ({mean - half:+z.3f} to {mean + half:+z.3f}) at step {steps[-1]}"


def choose_baseline(arms: Sequence[Arm], name: str | None) -> Arm:
    chosen = [arm for arm in arms if name is None or name == arm.label or Path(name).resolve() in arm.folders]
    require(chosen, f"--baseline {name} is not one of the runs' folders, or of {[arm.label for arm in arms]}.")
    return chosen[0]


def main(args: Args) -> None:
    require(args.output.suffix in (".png", ".svg", ".pdf"), "--output must end with .png, .svg or .pdf.")
    text_file, csv_file = args.output.with_suffix(".md"), args.output.with_suffix(".csv")
    require_free(args.output, text_file, csv_file)
    arms, notes = read_arms(args.folders, [name.replace("-", "_") for name in args.ignore])
    baseline = choose_baseline(arms, args.baseline)
    lines = [Line(arm.label, [run.curves for run in arm.seeds.values()], f"C{i}") for i, arm in enumerate(arms)]
    offline = all(is_offline(run.config) for arm in arms for run in arm.seeds.values())
    args = replace(args, metrics=args.metrics or (OFFLINE_METRICS if offline else ONLINE_METRICS))
    found = [name for name in args.metrics if any(aligned(line.runs, name)[0] for line in lines)]
    require(found, f"No run has any of {brief(args.metrics)}. A run's metrics.jsonl has the names.")
    if any("scored with " in arm.label for arm in arms):
        notes.append(
            "benchmark.evaluate scored some arms with other flags, so their eval/ metrics may not be comparable."
        )
    notes += [f"No run has {name}." for name in args.metrics if name not in found]

    against = {"steps": ("step", "Steps"), "time": ("minutes", "Minutes of training")}[args.against]
    draw([Panel(lines, name, name, against) for name in found], args.output)
    write_csv(lines, found, csv_file)
    rows = [[as_text(line.label), len(line.runs), *(result(line, name) for name in found)] for line in lines]
    parts = [markdown(["Run", "Seeds", *found], rows), *(as_text(note) + "\n" for note in notes)]
    if others := [arm for arm in arms if arm is not baseline]:
        rows = [
            [as_text(arm.label), len(arm.seeds.keys() & baseline.seeds.keys())]
            + [difference(arm, baseline, name) for name in found]
            for arm in others
        ]
        parts.append(f"Each arm minus {as_text(baseline.label)}, paired by seed, with the 95% interval:\n")
        parts.append(markdown(["Run", "Pairs", *found], rows))
    with replacing(text_file):
        text_file.write_text("\n".join(parts), encoding="utf-8")
    say("\n".join([f"Wrote {args.output}, {text_file} and {csv_file}.\n", *parts]))


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
