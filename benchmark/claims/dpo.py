"""DPO reaches the optimum of RL with a KL penalty if its pairs cover the completions, and otherwise does not.

The task is that of `optimum`. A pair's winner is drawn by the Bradley-Terry model, from the two completions' rewards.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmark.claims.optimum import TOY
from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, kl, mean
from benchmark.lab.recipes import write_recipe
from benchmark.lib.files import write_jsonl

BETA, STEPS, PAIRS = 0.5, 80, 128  # in a step
NARROW = ("aab", "bab")  # one is right for each prompt
COMMON = f"--steps {STEPS} --learning-rate 3e-3 --lr-schedule linear --export-every 16"
OFFLINE = f"--model $start --prompts-per-step {PAIRS} {COMMON}"
ARMS = {
    "rloo": f"rloo.py {TOY.flags} --group-size 16 --prompts-per-step 16 --kl-coef {BETA} {COMMON}",
    "dpo": f"$start/dpo.py --dataset $start/covering.jsonl --beta {BETA} {OFFLINE}",
    "dpo-narrow": f"$start/dpo.py --dataset $start/narrow.jsonl --beta {BETA} {OFFLINE}",
    "gpo": f"gpo.py --dataset $start/covering.jsonl --kl-coef {BETA} {OFFLINE}",
}
LABELS = {"rloo": "RLOO", "dpo": "DPO", "dpo-narrow": "DPO, two completions", "gpo": "GPO"}


def pair(exact: Exact, row: int, replies: Sequence[int]) -> Row:
    first, second = exact.rewards[row, replies]
    wins = random.random() < torch.sigmoid(first - second)
    return exact.group(row, replies) | {"rewards": [int(wins), int(not wins)]}


def prepare(start: Path) -> None:
    """`covering` has samples of the starting model. All pairs of `narrow` have the same two replies."""
    write_recipe("dpo", start / "dpo.py")
    exact, rows = Exact(TOY, start), [0, 1] * (STEPS * PAIRS // 2)
    sampled = [pair(exact, row, exact.reference[row].exp().multinomial(2).tolist()) for row in rows]
    write_jsonl(start / "covering.jsonl", sampled)
    write_jsonl(start / "narrow.jsonl", [pair(exact, row, [*map(exact.replies.index, NARROW)]) for row in rows])


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    """`chosen` is the change in the log-probability of the better of the two replies in `narrow`."""
    better = [*map(exact.replies.index, NARROW)]
    chosen = (logp - exact.reference)[[0, 1], better].mean().item()
    return {"gap": kl(logp, exact.optimum(BETA)), "reward": mean(logp, exact.rewards), "chosen": chosen}


def tests(runs: Runs) -> list[Test]:
    return [
        Test("DPO's KL to the optimum, with pairs that cover the completions", runs.end("dpo", "gap"), "below", 0.05),
        Test("The same, with pairs of two completions", runs.end("dpo-narrow", "gap"), "above", 0.1),
        Test(
            "There, the change in the better completion's log-probability", runs.end("dpo-narrow", "chosen"), "below", 0
        ),
    ]


def panels(runs: Runs) -> list[Panel]:
    lines = [runs.line(arm, label, ":" if arm == "dpo-narrow" else "-") for arm, label in LABELS.items()]
    return [Panel(lines, "gap", "KL to the optimum", log="y")]


CLAIM = Claim(
    number=13,
    says="DPO reaches the optimum of RL only if its pairs cover the completions",
    advice="Use varied pairs, which cover what the model may write",
    toy=TOY,
    prepare=prepare,
    arms=ARMS,
    measure=measure,
    metrics={"gap": "KL to the optimum", "reward": "Reward", "chosen": "Change in log p, better completion"},
    tests=tests,
    panels=panels,
)
