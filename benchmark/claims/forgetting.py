"""At equal skill on a new task, RL forgets less of an old one than fine-tuning does. The KL to the start predicts it.

The starting model has learned a word of three letters for each of 12 old prompts. For each of four new prompts, it has
four favourite completions, one for each first letter. Any completion that starts with the prompt's secret letter is
right. The demonstrations show a right completion that was drawn at random, and so is seldom the favourite.
"""

from pathlib import Path

import numpy as np
from torch import Tensor

from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, kl, mean, secret, words
from benchmark.lib.files import write_jsonl

OLD, NEW, SKILL = slice(0, 12), slice(12, 16), 0.6


def rows() -> list[Row]:
    prompts = words("abcd", 2)  # the new ones start with d
    return [{"prompt": prompt, "answer": secret("abcd", 3 if i < NEW.start else 1)} for i, prompt in enumerate(prompts)]


TOY = Toy("abcd", longest=3, rows=rows)
COMMON = "--steps 60 --prompts-per-step 8 --learning-rate 3e-4 --export-every 3"
ARMS = {
    "grpo": f"grpo.py {TOY.flags.replace('train.jsonl', 'new.jsonl')} {COMMON}",
    "sft": f"gpo.py --loss-type sft --model $start --dataset $start/demonstrations.jsonl {COMMON}",
    "sft-own": f"gpo.py --loss-type sft --model $start --dataset $start/own.jsonl {COMMON}",
}
LABELS = {"grpo": "GRPO", "sft": "Fine-tuning on demonstrations", "sft-own": "Fine-tuning on its own right completions"}


def prepare(start: Path) -> None:
    exact = Exact(TOY, start)
    target = exact.rewards.clone()
    for row in range(NEW.start, NEW.stop):
        target[row] = 0.001  # so that the KL stays finite
        target[row, [exact.replies.index(letter + secret("abcd", 2)) for letter in "abcd"]] = 1
    exact.fit(target, start, steps=800)
    exact = Exact(TOY, start)
    right, new = exact.reference.exp() * exact.rewards, range(NEW.start, NEW.stop)
    write_jsonl(start / "new.jsonl", exact.rows[NEW])
    shown = [exact.group(row, [exact.replies.index(exact.rows[row]["answer"] + secret("abcd", 2))] * 8) for row in new]
    write_jsonl(start / "demonstrations.jsonl", shown)
    write_jsonl(
        start / "own.jsonl", [exact.group(row, right[row].multinomial(8, True).tolist()) for row in [*new] * 120]
    )


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    """The KL is from the start to the policy, on the new prompts alone."""
    skills = {name: mean(logp[part], exact.rewards[part]) for name, part in {"old": OLD, "new": NEW}.items()}
    return skills | {"reply_kl": kl(exact.reference[NEW], logp[NEW])}


def tests(runs: Runs) -> list[Test]:
    old = {arm: runs.when(arm, "old", "new", reaches=SKILL) for arm in ARMS}
    kls, kept = (np.hstack([runs.values(arm, name)[:, 1:] for arm in ARMS]) for name in ("reply_kl", "old"))
    correlation = np.array([np.corrcoef(x, -y)[0, 1] for x, y in zip(kls, kept, strict=True)])
    steps = np.tile(np.arange(kept.shape[1] // len(ARMS)), len(ARMS))
    by_step = np.array([np.corrcoef(steps, -y)[0, 1] for y in kept])
    level = f"{SKILL}{runs.falling_short(('grpo', 'sft'), 'new', SKILL)}"
    return [
        Test(
            f"Old skill at a new skill of {level}: GRPO minus demonstrations", old["grpo"] - old["sft"], "above", 0.05
        ),
        Test(
            f"Correlation of the KL with forgetting, over all arms and steps. The step's is {by_step.mean():.2f}",
            correlation,
            "above",
            0.7,
        ),
    ]


def panels(runs: Runs) -> list[Panel]:
    lines = [runs.line(arm, label, ":" if arm == "sft-own" else "-") for arm, label in LABELS.items()]
    axes = [("new", "Reward on the new task"), ("reply_kl", "KL from the start, on the new task")]
    return [Panel(lines, "old", "Reward on the old task", against) for against in axes]


CLAIM = Claim(
    number=14,
    says="RL forgets less than fine-tuning, and the KL to the start predicts how much",
    advice="To keep old skills, train on samples of the model itself",
    toy=TOY,
    prepare=prepare,
    arms=ARMS,
    measure=measure,
    metrics={"new": "New task", "old": "Old task", "reply_kl": "KL from the start"},
    tests=tests,
    panels=panels,
)
