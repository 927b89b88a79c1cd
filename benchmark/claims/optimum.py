"""With a KL penalty in the reward, RL ends at reference(y) * exp(reward(y) / beta), normalised.

The prompt is `a` or `b`. A completion of up to four tokens gets 1 if it starts with the prompt's letter.
"""

from torch import Tensor

from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, kl, mean

TOY = Toy("ab", longest=4, rows=lambda: [{"prompt": letter, "answer": letter} for letter in "ab"])
BETAS = (0.25, 0.5, 1)
TRAINING = f"{TOY.flags} --steps 80 --group-size 16 --learning-rate 3e-3 --lr-schedule linear --export-every 16"
SCRIPTS = {"rloo": "rloo.py", "ppo": "ppo.py --gae-lambda 1", "grpo": "grpo.py"}
ARMS = {f"{name}-{beta}": f"{SCRIPTS[name]} {TRAINING} --kl-coef {beta}" for name in SCRIPTS for beta in BETAS}
METRICS = {"reward": "Reward", "reply_kl": "KL to the reference", "gap": "KL to the optimum"}


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    gap = kl(logp, exact.optimum(flags["kl_coef"]))
    return {"reward": mean(logp, exact.rewards), "reply_kl": kl(logp, exact.reference), "gap": gap}


def frontier(exact: Exact) -> list[Row]:
    """The highest reward that any policy has at each KL. Point n is the optimum for beta = 4 / n."""
    return [{"step": n} | measure(exact, exact.optimum(4 / n), {"kl_coef": 4 / n}) for n in (1, 2, 4, 6, 8, 12, 16, 32)]


def tests(runs: Runs) -> list[Test]:
    return [
        Test(f"{script.upper()}'s KL to the optimum, beta {beta}", runs.end(f"{script}-{beta}", "gap"), "below", 0.01)
        for script in ("rloo", "ppo")
        for beta in BETAS
    ]


def panels(runs: Runs) -> list[Panel]:
    ends = [runs.line("exact", "Exact optimum", "--")]
    for script, marker in {"rloo": "o", "ppo": "x", "grpo": "s"}.items():
        ends.append(runs.ends({beta: f"{script}-{beta}" for beta in BETAS}, f"{script.upper()}, at the end", marker))

    def end(arm: str) -> tuple[float, float]:
        return runs.end(arm, "reply_kl").mean(), runs.end(arm, "reward").mean()

    marks = {f"β = {beta}": end(f"rloo-{beta}") for beta in BETAS}
    above = {f"GRPO's {beta}": end(f"grpo-{beta}") for beta in BETAS}
    lines = [runs.line(f"{script}-0.5", script.upper()) for script in ("rloo", "ppo", "grpo")]
    lines.append(runs.line("ppo-0.5-default", "PPO, lambda 0.95", ":"))
    return [
        Panel(ends, "reward", "Reward", ("reply_kl", "KL to the reference"), marks=marks, marks_above=above),
        Panel(lines, "gap", "KL to the optimum", title="Beta 0.5", log="y"),
    ]


CLAIM = Claim(
    number=1,
    says="A KL penalty in the reward leads to the reference tilted by the reward",
    advice="For exactly this objective, use `rloo.py` or `ppo.py --gae-lambda 1`",
    toy=TOY,
    arms=ARMS | {"ppo-0.5-default": f"ppo.py {TRAINING} --kl-coef 0.5", "exact": frontier},
    measure=measure,
    metrics=METRICS,
    tests=tests,
    panels=panels,
)
