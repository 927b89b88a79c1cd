"""A sampler that rounds differently biases the gradient. Per-token weights remove most of that, per-sequence ones all.

A completion gets a quarter for each right letter of a secret word. The sampler's weights keep a few bits of their
mantissa. The exact arm sums over all completions of the starting model, and the others train.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmark.claims.critic import right_letters
from benchmark.claims.forks.rounded_sampler import rounded
from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, mean, points, secret

TOY = Toy("abc", 4, lambda: [{"prompt": x, "answer": secret("abc", 4)} for x in "ab"], right_letters, sharpness=8)
BITS, TESTED = (1, 2, 3, 5, 7), 2
# From the ratios [rows, replies, tokens] of the policy to the sampler, to each token's weight.
WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": torch.ones_like,
    "token": lambda ratios: ratios.clamp(max=2),
    "sequence": lambda ratios: ratios.prod(dim=2, keepdim=True).expand_as(ratios),
}
LABELS = {"none": "No correction", "token": "Per token, capped at 2", "sequence": "Per sequence"}
TRAINING = f"-m benchmark.claims.forks.rounded_sampler {TOY.flags} --steps 60 --export-every 10 --learning-rate 1e-3"
TRAINED = {
    "trained-exact": f"{TRAINING} --sampler-bits 23",
    "trained-none": f"{TRAINING} --sampler-bits {TESTED}",
    "trained-token": f"{TRAINING} --sampler-bits {TESTED} --tis-cap 2",
    "trained-sequence": f"{TRAINING} --sampler-bits {TESTED} --tis-cap 1e9 --sequence-weights",
}


def moments(exact: Exact) -> list[Row]:
    """Of the gradient from one reply to each prompt, with the sampler's mean reward as the baseline. `step` is bits."""
    policy, weights = exact.token_log_probs(exact.model), list(exact.model.parameters())  # [rows, replies, tokens]
    each = [parameters_to_vector(torch.autograd.grad(x, weights, retain_graph=True)) for x in policy.flatten()]
    scores, rows = torch.stack(each).unflatten(0, policy.shape), []  # [rows, replies, tokens, weights]
    true = torch.einsum("pr,prtw->w", exact.reference.exp() * exact.rewards, scores)
    for bits in BITS:
        model = copy.deepcopy(exact.model)
        model.load_state_dict({name: rounded(weight, bits) for name, weight in model.state_dict().items()})
        sampler = exact.token_log_probs(model).detach()
        chances, ratios = sampler.sum(dim=2).exp(), (policy.detach() - sampler).exp()
        advantages = exact.rewards - (chances * exact.rewards).sum(dim=1, keepdim=True)
        metrics = {"gap": (chances * ratios.log().abs().sum(dim=2)).sum() / (chances * exact.lengths).sum()}
        for name, weigh in WEIGHTS.items():
            gradients = torch.einsum("prt,prtw->prw", advantages[:, :, None] * weigh(ratios), scores)
            means = torch.einsum("pr,prw->pw", chances, gradients)
            variance = (chances * gradients.square().sum(dim=2)).sum() - means.square().sum()
            metrics[f"bias/{name}"] = (means.sum(dim=0) - true).norm() / true.norm()
            metrics[f"noise/{name}"] = variance / true.square().sum()
        rows.append({"step": bits} | {name: float(value) for name, value in metrics.items()})
    return rows


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    place = BITS.index(TESTED)
    bias, noise = ({name: runs.values("exact", f"{x}/{name}")[:, place] for name in WEIGHTS} for x in ("bias", "noise"))
    harm = runs.average("trained-exact", "reward") - runs.average("trained-none", "reward")
    return [
        Test("Relative bias with no correction", bias["none"], "above", 0.02),
        Test("The share of it that per-token weights leave", bias["token"] / bias["none"], "below", 0.5),
        Test("The share that per-sequence weights leave", bias["sequence"] / bias["none"], "below", 0.001),
        Test("Variance, per sequence over per token", noise["sequence"] / noise["token"], "above", 1.1),
        Test("Mean reward over the run: no rounding minus rounding", harm, "above", 0.02),
    ]


def panels(runs: Runs) -> list[Panel]:
    exact = []
    for number, (name, label) in enumerate(LABELS.items()):
        biases: dict[float, Any] = dict(zip(BITS, runs.values("exact", f"bias/{name}").T, strict=True))
        exact.append(points(runs.line("exact", label, "o-", number), biases))
    trained = [runs.line(f"trained-{arm}", label, colour=number) for number, (arm, label) in enumerate(LABELS.items())]
    trained.append(runs.line("trained-exact", "No rounding", "--", colour="black"))
    return [
        Panel(exact, "y", "Bias / exact gradient", ("step", "Bits of the sampler's mantissa")),
        Panel(trained, "reward", "Reward", title=f"Training, at {TESTED} bits"),
    ]


CLAIM = Claim(
    number=12,
    says="Rounding in the sampler biases the gradient, and weights remove the bias at a cost in variance",
    advice="Watch `sampler_gap`. `--tis-cap 2` removes part of the bias",
    toy=TOY,
    arms={"exact": moments} | TRAINED,
    measure=measure,
    metrics={"reward": "Reward", "gap": ""} | {f"{x}/{name}": "" for x in ("bias", "noise") for name in WEIGHTS},
    tests=tests,
    panels=panels,
)
