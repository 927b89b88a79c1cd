"""Turn the stored learning runs into tables and plots."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmark.experiments import EXPERIMENTS
from benchmark.measure import Results, publish, publish_text

Runs = list[dict[str, Any]]  # one for each seed
REWARD, RANKING = "eval/reward/mean", "eval/ranking_accuracy"
NAMES = {"grpo": "GRPO", "rloo": "RLOO", "ppo": "PPO", "trl": "TRL's GRPO"}
COLOURS = {"grpo": "#0072b2", "rloo": "#009e73", "ppo": "#d55e00", "trl": "#555555"}
GOAL = 0.25  # the accuracy for which the arithmetic table gives the time


def stored(folder: Path, experiment: str) -> dict[str, Any]:
    return Results(folder / "learning" / f"{experiment}.json").data["runs"]


def variants(folder: Path, experiment: str) -> dict[str, Runs]:
    runs = stored(folder, experiment)
    found = {label: [runs[key] for key in sorted(runs) if key.split()[0] == label] for label in EXPERIMENTS[experiment]}
    return {label: seeds for label, seeds in found.items() if seeds}


def steps(runs: Runs, name: str = REWARD) -> list[int]:
    return [step for step, _ in runs[0]["curves"][name]]


def values(runs: Runs, name: str) -> np.ndarray:
    """[seeds, points]"""
    return np.array([[value for _, value in run["curves"][name]] for run in runs])


def minutes(runs: Runs) -> np.ndarray:
    """[seeds, evaluations] the time spent in steps before each evaluation."""
    return np.pad(values(runs, "time/step").cumsum(axis=1), ((0, 0), (1, 0)))[:, steps(runs)] / 60


def spread(seeds: Any, digits: int = 2) -> str:
    """The mean, with the least and the greatest seed if they differ."""
    mean, low, high = (f"{reduce(seeds):.{digits}f}" for reduce in (np.mean, np.min, np.max))
    return mean if low == high else f"{mean} ({low} to {high})"


def time_to_goal(runs: Runs) -> str:
    """When the mean curve, straight between evaluations, first reaches the goal."""
    times, scores = minutes(runs).mean(axis=0), values(runs, REWARD).mean(axis=0)
    first = int(np.argmax(scores >= GOAL))
    pair = slice(max(first - 1, 0), first + 1)
    return f"{np.interp(GOAL, scores[pair], times[pair]):.1f}" if scores[first] >= GOAL else "not reached"


def plot(
    path: Path, title: str, measure: str, found: dict[str, Runs], panels: dict[str, Callable[[Runs], Any]]
) -> None:
    """A panel for each x axis. A thick line is the mean over seeds, and a thin one is a seed."""
    figure = Figure(figsize=(4.6 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title, fontsize=11)
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (axis, position) in zip(row, panels.items(), strict=True):
        for label, runs in found.items():
            y = values(runs, REWARD)
            x = np.broadcast_to(position(runs), y.shape)
            axes.plot(x.T, y.T, color=COLOURS[label], alpha=0.3, linewidth=0.8)
            axes.plot(x.mean(axis=0), y.mean(axis=0), "o-", color=COLOURS[label], markersize=3, label=NAMES[label])
        axes.set_xlabel(axis)
        axes.locator_params(axis="x", steps=[1, 2, 5, 10], integer=True)
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel(measure)
    row[-1].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def arithmetic(folder: Path, found: dict[str, Runs]) -> None:
    rows = []
    for label, runs in found.items():
        scores, seconds = values(runs, REWARD), values(runs, "time/step").mean()
        figures = [spread(scores[:, 0]), spread(scores[:, -1]), f"{seconds:.1f}", time_to_goal(runs)]
        rows.append([NAMES[label], len(runs), steps(runs)[-1], *figures])
    header = ["Trainer", "Seeds", "Steps", "Before", "After", "Seconds a step", f"Minutes to {GOAL}"]
    publish(folder, "arithmetic", header, rows)
    plot(
        folder / "arithmetic.png",
        "Two-digit arithmetic, SmolLM2-135M-Instruct",
        "Held-out accuracy",
        found,
        {"Steps": steps, "Minutes of training on two cores": minutes},
    )


def untrained(folder: Path, found: dict[str, Runs]) -> None:
    names = ("eval/reward/answer/mean", "eval/reward/anywhere/mean", "eval/truncated")
    rows = [[label, *(spread(values(runs, name)) for name in names)] for label, runs in found.items()]
    publish(folder, "untrained", ["Replies", "The last number is right", "Any number is right", "Cut"], rows)


def sentiment(folder: Path, found: dict[str, Runs]) -> None:
    def kl(runs: Runs) -> np.ndarray:
        return values(runs, "eval/kl") * values(runs, "eval/length/mean")

    def text(runs: Runs) -> list[str]:
        return [spread([run["perplexity"] for run in runs], 0), spread([run["distinct_pairs"] for run in runs])]

    base = stored(folder, "sentiment")["untrained"]
    rows = [["Untrained", "", spread(values(next(iter(found.values())), REWARD)[:, 0]), "0", *text([base])]]
    for label, runs in found.items():
        figures = [spread(values(runs, REWARD)[:, -1]), spread(kl(runs)[:, -1], 1), *text(runs)]
        rows.append([NAMES[label], str(len(runs)), *figures])
    publish(folder, "sentiment", ["Policy", "Seeds", "Positive", "KL, nats", "Perplexity", "Distinct word pairs"], rows)
    # Quoted on one line each, so that a model's words cannot end the block or the marker.
    writers = {"Untrained": base} | {NAMES[label]: runs[0] for label, runs in found.items()}
    lines = [
        f"{name:<10} " + json.dumps(run["samples"][i]).replace("<", "\\u003c") + "\n"
        for i in range(2)
        for name, run in writers.items()
    ]
    publish_text(folder, "sentiment-samples", f"```text\n{''.join(lines)}```\n")
    plot(
        folder / "sentiment.png",
        "Positive reviews, distilgpt2",
        "Held-out positive probability",
        found,
        {"Steps": steps, "KL to the untrained model, nats a completion": kl},
    )


def before_and_after(experiment: str, label: str, runs: Runs) -> list[Any]:
    name = {"gpo": RANKING}.get(label, "eval/teacher_kl" if experiment == "teacher" else REWARD)
    ends = [spread(values(runs, name)[:, end]) for end in (0, -1)]
    return [f"`{label}.py`", steps(runs, name)[-1], f"`{name}`", *ends]


def report(folder: Path) -> None:
    for section in (arithmetic, untrained, sentiment):
        if found := variants(folder, section.__name__):
            section(folder, found)
    header = ["Script", "Steps", "Held-out metric", "Before", "After"]
    rows = [before_and_after("defaults", label, runs) for label, runs in variants(folder, "defaults").items()]
    publish(folder, "defaults", header, rows)
    rows = [
        [name, *before_and_after(name, label, runs)]
        for name in ("encoder-decoder", "images", "teacher")
        for label, runs in variants(folder, name).items()
    ]
    publish(folder, "others", ["Experiment", *header], rows)
