"""The upper clip lowers the entropy, and the lower clip raises it.

Each of four prompts has a secret key of two letters, and a completion gets 1 if it starts with the key. A second task
has random rewards, so that only the clip can move the entropy on average. The starting model has likely and unlikely
tokens, and a rollout is used eight times, so that the clip acts often.
"""

from typing import Any

import torch
from torch import Tensor

from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, mean, secret


def coin(completions: list[str], **_: Any) -> list[float]:
    return torch.rand(len(completions)).round().tolist()  # --seed decides a reward's draws


TOY = Toy("abcd", 4, rows=lambda: [{"prompt": letter, "answer": secret("abcd", 2)} for letter in "abcd"], sharpness=8)
TRAINING = f"grpo.py {TOY.flags} --steps 10 --prompts-per-step 64 --epochs 8 --learning-rate 3e-4 --export-every 1"
TASKS = {"coin": f"--reward {__name__}:coin", "keys": ""}
CLIPS = {"0.2": "", "0.28": "--clip-high 0.28", "no-lower": "--clip-low 1"}
LABELS = {"0.2": "Both clips 0.2", "0.28": "Upper clip 0.28", "no-lower": "No lower clip"}
ARMS = {f"{task}-{clip}": f"{TRAINING} {TASKS[task]} {CLIPS[clip]}" for task in TASKS for clip in CLIPS}
del ARMS["keys-no-lower"]


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reply_entropy": mean(logp, -logp), "reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    coin = {clip: runs.average(f"coin-{clip}", "reply_entropy") for clip in CLIPS}
    # A looser clip also learns faster, which lowers the entropy by itself. So the keys are compared at equal reward.
    keys = {clip: runs.when(f"keys-{clip}", "reply_entropy", "reward", reaches=0.3) for clip in ("0.2", "0.28")}
    short = runs.falling_short(("keys-0.2", "keys-0.28"), "reward", 0.3)
    return [
        Test(
            "Coin, mean over the run: entropy gained with an upper clip of 0.28",
            coin["0.28"] - coin["0.2"],
            "above",
            0.02,
        ),
        Test(
            "Coin, mean over the run: entropy gained with no lower clip", coin["no-lower"] - coin["0.2"], "below", -0.02
        ),
        Test(f"Keys, at a reward of 0.3{short}: entropy gained with 0.28", keys["0.28"] - keys["0.2"], "above", 0.02),
    ]


def panels(runs: Runs) -> list[Panel]:
    lines = {
        task: [
            runs.line(f"{task}-{clip}", LABELS[clip], colour=i)
            for i, clip in enumerate(CLIPS)
            if f"{task}-{clip}" in ARMS
        ]
        for task in TASKS
    }
    return [
        Panel(lines["coin"], "reply_entropy", "Entropy of a completion", title="Coin"),
        Panel(lines["keys"], "reply_entropy", "Entropy of a completion", ("reward", "Reward"), "Keys"),
    ]


CLAIM = Claim(
    number=8,
    says="The upper clip lowers the entropy, and the lower clip raises it",
    advice="Watch `entropy` when you change either clip",
    toy=TOY,
    seeds=range(10, 30),
    arms=ARMS,
    measure=measure,
    metrics={
        "reply_entropy": "Entropy of a completion",
        "reward": "Reward for the keys",
        "clip_fraction": "Clipped tokens",
    },
    tests=tests,
    panels=panels,
)
