"""With a final reward, lambda near 1 is best. A critic helps when each prompt has one sample and the prompts differ.

Each of four prompts has a secret word of four letters. A completion gets a quarter for each letter in its right place.
In the second task it also gets its prompt's base of 0 to 3, so some prompts are easy to score on and others hard.
"""

from typing import Any

from torch import Tensor

from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, mean, secret


def right_letters(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [sum(map(str.__eq__, reply, word)) / 4 for reply, word in zip(completions, answer, strict=True)]


def with_base(completions: list[str], answer: list[str], base: list[float], **_: Any) -> list[float]:
    return [score + more for score, more in zip(right_letters(completions, answer), base, strict=True)]


def rows() -> list[Row]:
    return [{"prompt": letter, "answer": secret("abcd", 4), "base": base} for base, letter in enumerate("abcd")]


TOY = Toy("abcd", longest=4, rows=rows, reward=right_letters)
ALIKE = f"{TOY.flags} --steps 60 --export-every 10 --kl-coef 0 --prompts-per-step 32 --group-size 1 --epochs 2"
UNLIKE = ALIKE.replace("right_letters", "with_base")
ARMS = {  # each with the best of four learning rates
    "ppo-0": f"ppo.py {ALIKE} --gae-lambda 0 --learning-rate 3e-3",
    "ppo-0.5": f"ppo.py {ALIKE} --gae-lambda 0.5 --learning-rate 1e-3",
    "ppo-0.95": f"ppo.py {ALIKE} --gae-lambda 0.95 --learning-rate 1e-3",
    "ppo-1": f"ppo.py {ALIKE} --gae-lambda 1 --learning-rate 3e-3",
    "ppo-1-no-critic": f"ppo.py {ALIKE} --gae-lambda 1 --value-coef 0 --learning-rate 3e-3",
    "ppo-base": f"ppo.py {UNLIKE} --gae-lambda 1 --learning-rate 3e-3",
    "ppo-base-no-critic": f"ppo.py {UNLIKE} --gae-lambda 1 --value-coef 0 --learning-rate 1e-2",
    "rloo-base": f"rloo.py {UNLIKE} --prompts-per-step 8 --group-size 4 --learning-rate 3e-3",
}


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"right": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    pairs = {
        "Right letters, lambda 1 minus lambda 0": ("ppo-1", "ppo-0"),
        "Lambda 1 minus lambda 0.5": ("ppo-1", "ppo-0.5"),
        "With bases: a critic minus none": ("ppo-base", "ppo-base-no-critic"),
    }
    return [Test(what, runs.end(a, "right") - runs.end(b, "right"), "above", 0.05) for what, (a, b) in pairs.items()]


def panels(runs: Runs) -> list[Panel]:
    by_lambda = runs.ends({lam: f"ppo-{lam}" for lam in (0, 0.5, 0.95, 1)}, "PPO")
    lines = [runs.line("ppo-base", "PPO"), runs.line("ppo-base-no-critic", "PPO, no critic", ":")]
    return [
        Panel([by_lambda], "right", "Right letters, at the end", ("step", "Lambda"), "Without bases"),
        Panel([*lines, runs.line("rloo-base", "RLOO, groups of 4")], "right", "Right letters", title="With bases"),
    ]


CLAIM = Claim(
    number=4,
    says="Lambda near 1 is best, and a critic helps when prompts differ in difficulty",
    advice="Keep `--gae-lambda` near 1. Keep the critic if prompts differ in difficulty and have one sample each",
    toy=TOY,
    arms=ARMS,
    measure=measure,
    metrics={"right": "Right letters"},
    tests=tests,
    panels=panels,
)
