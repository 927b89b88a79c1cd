"""The table and the plot of `frontier`: trained policies beside the exact optimum."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmark.lab.experiments import BETA, KL, REWARD, START_SAMPLES
from benchmark.lab.optimum import best_of, objective_error, optimum
from benchmark.lib.charts import Line, Panel
from benchmark.lib.curves import Curves, aligned
from benchmark.lib.intervals import with_margin


def success_rates(start: Line) -> np.ndarray:
    """[prompts] over the samples of all seeds."""
    return aligned(start.runs, "success_rate")[1].mean(axis=0)


def table(start: Line, trained: Sequence[Line]) -> tuple[list[str], list[list[object]]]:
    p = success_rates(start)
    reward, kl = optimum(p, BETA)
    attainable = reward - BETA * kl - p.mean()
    error, bias = objective_error(p, START_SAMPLES * len(start.runs), BETA)

    def exact(label: str, reward: float, kl: float, remark: str = "") -> list[object]:
        objective = reward - BETA * kl
        share = (objective - p.mean()) / attainable
        return [label, f"{reward:.3f}", f"{kl:.2f}", f"{objective:.3f}{remark}", f"{share:.0%}", ""]

    rows = [exact("The starting model", p.mean(), 0)]
    for line in trained:
        rewards, kls = (values[:, -1] for values in aligned(line.runs, REWARD, KL)[1:])
        objectives = rewards - BETA * kls
        shares = (objectives - p.mean()) / attainable
        figures = with_margin(rewards), with_margin(kls, 2), with_margin(objectives), f"{shares.mean():z.0%}"
        rows.append([line.label, *figures, ", ".join(f"{share:z.0%}" for share in shares)])
    rows += [exact(f"Best of {n}", *best_of(p, n)) for n in (2, 4)]
    rows.append(exact("The optimum", reward, kl, f" ± {1.96 * error:.3f}, with a bias of {bias:.4f}"))
    return ["Policy", "Reward", "KL", f"Reward − {BETA} KL", "Share of the attainable gain", "Each seed"], rows


def through(points: Sequence[tuple[float, float]]) -> list[Curves]:
    rewards, kls = zip(*points, strict=True)
    return [{REWARD: list(enumerate(rewards)), KL: list(enumerate(kls))}]


def panel(start: Line, trained: Sequence[Line]) -> Panel:
    p = success_rates(start)
    lines = [
        Line("The optimum", through([optimum(p, beta) for beta in np.geomspace(100, BETA, 60)]), "black"),
        Line("Best of 1, 2, 4, 8", through([best_of(p, n) for n in (1, 2, 4, 8)]), "#777777", "s:"),
    ]
    for line in trained:  # each seed's end
        lines.append(replace(line, runs=[{name: run[name][-1:] for name in (REWARD, KL)} for run in line.runs]))
    return Panel(lines, REWARD, "Reward", (KL, "KL per completion, in nats"))
