"""Training on the starting model's samples gains less than training online. Does GPO beat fine-tuning on the best?

Each of three prompts has a secret word of six letters. A completion gets a sixth for each letter before its first
mistake. The starting model seldom gets far, so its samples say little about the last letters.
"""

from os.path import commonprefix
from typing import Any

from torch import Tensor

from benchmark.claims.shared import Claim, Exact, Panel, Row, Runs, Test, Toy, mean, secret
from benchmark.lib.charts import COLOURS


def progress(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [len(commonprefix(pair)) / 6 for pair in zip(completions, answer, strict=True)]


TOY = Toy("abc", longest=6, rows=lambda: [{"prompt": x, "answer": secret("abc", 6)} for x in "abc"], reward=progress)
SAMPLE = f"grpo.py {TOY.flags} --steps 60 --learning-rate 0 --save-rollouts --seed $seed --output-dir $run/samples"
OFFLINE = "--model $start --dataset $run/samples/rollouts.jsonl --steps 60 --export-every 10"
LOG = "--loss-type log_probability"
ARMS = {  # each with the best of four learning rates
    "grpo": f"grpo.py {TOY.flags} --steps 60 --export-every 10 --learning-rate 3e-3",
    "gpo": f"{SAMPLE} && gpo.py {OFFLINE} --learning-rate 3e-3",
    "gpo-log": f"{SAMPLE} && gpo.py {OFFLINE} {LOG} --learning-rate 3e-3",
    "best": f"{SAMPLE} && -m benchmark.claims.forks.best_samples {OFFLINE} {LOG} --learning-rate 1e-2",
}


def measure(exact: Exact, logp: Tensor, flags: Row) -> Row:
    return {"reward": mean(logp, exact.rewards)}


def tests(runs: Runs) -> list[Test]:
    pairs = [("grpo", "gpo"), ("grpo", "gpo-log"), ("grpo", "best"), ("gpo", "best")]
    end = {arm: runs.end(arm, "reward") for arm in ARMS}
    return [Test(f"Reward, `{one}` minus `{other}`", end[one] - end[other], "above", 0.05) for one, other in pairs]


def panels(runs: Runs) -> list[Panel]:
    lines = [runs.line("grpo", "GRPO, online"), runs.line("gpo", "GPO"), runs.line("gpo-log", "GPO with log p", ":")]
    lines.append(runs.line("best", "Fine-tuning on the best", colour=COLOURS["sft"]))
    return [Panel(lines, "reward", "Reward", levels={"The whole word": 1})]


CLAIM = Claim(
    number=10,
    says="Offline training gains less than online, and GPO beats fine-tuning on the best samples",
    advice="Train online if you can score new completions",
    toy=TOY,
    arms=ARMS,
    measure=measure,
    metrics={"reward": "Reward"},
    tests=tests,
    panels=panels,
)
