"""Plot runs side by side: `python -m benchmark.plot runs/*`. Those that differ only in their seed are one line."""

import hashlib
import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmark.runs import read_jsonl
from common.errors import UserError, brief, require

Curve = Sequence[Sequence[float]]  # (step, value)
SAME_EXPERIMENT = {"seed", "id", "started", "output_dir", "resume", "config", "versions", "fingerprints", "earlier"}
SAME_EXPERIMENT |= {"world_size", "save_every", "keep_checkpoints", "save_rollouts", "track", "profile"}
SAME_EXPERIMENT |= {"export_every", "export_dtype", "merge_lora"}


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    metrics: tuple[str, ...] = ("eval/reward/mean", "reward/mean", "length/mean")  # a panel for each that a run has
    output: Path = Path("runs.png")


def draw(lines: Mapping[str, Sequence[Mapping[str, Curve]]], panels: Mapping[str, str], path: Path) -> None:
    """A line is the mean over the seeds that reached each step, in a band from the least to the greatest."""
    figure = Figure(figsize=(4.6 * len(panels), 3.8), layout="constrained")
    handles = {}
    for axes, (metric, title) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for number, (label, seeds) in enumerate(lines.items()):
            curves = [{step: value for step, value in seed.get(metric, ())} for seed in seeds]
            steps = sorted({step for curve in curves for step in curve})
            values = [[curve[step] for curve in curves if step in curve] for step in steps]
            mean, low, high = ([reduce(x) for x in values] for reduce in (np.mean, np.min, np.max))
            (handles[label],) = axes.plot(steps, mean, color=f"C{number}", marker="." if len(steps) < 30 else "")
            axes.fill_between(steps, low, high, color=f"C{number}", alpha=0.15, linewidth=0)
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.set_xlabel("Steps")
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    columns = len(handles) if sum(map(len, handles)) < 35 * len(panels) else 1
    labels = [textwrap.fill(label, 50 * len(panels)) for label in handles]
    legend = figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels hold users' flags
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _config(folder: Path) -> dict[str, Any]:
    """With a hash of the script's text, since an edit makes another experiment."""
    config = json.loads((folder / "config.json").read_text())
    text = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return config | {"text": hashlib.sha256(text).hexdigest()[:6] if text else "unknown"}


def experiments(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Folders by a label of the script and the flags that set them apart from any other run that has them."""
    configs = {folder: _config(folder) for folder in folders if (folder / "metrics.jsonl").is_file()}
    require(configs, f"{folders[0] if folders else 'That'} is not a run's folder: it has no metrics.jsonl.")
    for folder in sorted(set(folders) - configs.keys()):
        print(f"Leaving out {folder}, which has no metrics.jsonl.")
    groups: dict[str, list[Path]] = {}
    for folder, config in configs.items():
        same_script = [other for other in configs.values() if other["script"] == config["script"]]
        differing = []
        for name in sorted(config.keys() - SAME_EXPERIMENT - {"script"}):
            peers = same_script if name == "text" else configs.values()  # two scripts always differ in their text
            if any(peer.get(name, config[name]) != config[name] for peer in peers):
                differing.append(name)
        label = " ".join([config["script"], *(f"{name}={config[name]}" for name in differing)])
        groups.setdefault(label, []).append(folder)
    return groups


def main(args: Args) -> None:
    def curves(folder: Path) -> dict[str, Curve]:
        rows = read_jsonl(folder / "metrics.jsonl")
        return {name: [(row["step"], row[name]) for row in rows if row.get(name) is not None] for name in args.metrics}

    lines = {f"{label} ({len(runs)})": [*map(curves, runs)] for label, runs in experiments(args.folders).items()}
    found = [name for name in args.metrics if any(seed[name] for seeds in lines.values() for seed in seeds)]
    require(found, f"No run has any of {brief(args.metrics)}. docs/metrics.md lists the names.")
    draw(lines, {name: name for name in found}, args.output)
    missing = "".join(f" No run has {name}." for name in args.metrics if name not in found)
    print(f"Wrote {args.output}, with the number of seeds after each label.{missing}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except UserError as error:
        raise SystemExit(error) from None
