"""The learning experiments: what each one runs, and the data that it needs."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.measure import ROOT
from benchmark.workloads import MODEL
from common.data import builtin_tasks

SENTIMENT_POLICY = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Variant:
    script: str  # a script, or trl for TRL's GRPO
    settings: dict[str, Any]  # all other flags have their defaults; DATA stands for the folder that `write_data` fills
    seeds: int = 1


OWN_FILES = dict(dataset="DATA/train.jsonl", eval_dataset="DATA/test.jsonl")
ARITHMETIC = dict(steps=20, prompts_per_step=8, group_size=8, max_new_tokens=16, kl_coef=0.0, learning_rate=1e-5)
TRL = dict(model=MODEL, dataset="DATA/arithmetic.jsonl", reward="finished", save_every=5, micro_batch=16)
UNTRAINED = dict(steps=0, max_new_tokens=128, reward=["answer", "benchmark/experiments.py:anywhere"])
SENTIMENT = dict(model=SENTIMENT_POLICY, dataset="sentiment", steps=30, group_size=4, learning_rate=5e-5, eval_every=6)
ENCODER_DECODER = dict(
    model="google/flan-t5-small",
    dataset="sentiment",
    prompt="Continue the review: {prompt} ",
    steps=20,
    group_size=4,
    learning_rate=1e-4,
)
IMAGES = dict(
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    **OWN_FILES,
    processor_options='{"do_image_splitting": false}',
    reward="finished_answer",
    max_new_tokens=4,
    steps=10,
    prompts_per_step=4,
    group_size=6,
    eval_prompts=50,
)
TEACHER = dict(teacher="HuggingFaceTB/SmolLM2-360M-Instruct", reward="none", steps=20, group_size=4, eval_prompts=100)

EXPERIMENTS: dict[str, dict[str, Variant]] = {
    "defaults": {script: Variant(script, {}) for script in ("grpo", "rloo", "ppo", "gpo")},
    "arithmetic": {
        **{script: Variant(script, ARITHMETIC | dict(eval_every=5), seeds=3) for script in ("grpo", "rloo", "ppo")},
        "trl": Variant("trl", ARITHMETIC | TRL),
    },
    "untrained": {
        "sampled": Variant("grpo", UNTRAINED),
        "greedy": Variant("grpo", UNTRAINED | dict(eval_greedy=True)),
    },
    "sentiment": {
        # GRPO divides its rewards by their deviation, so it needs a larger weight for a like pull.
        script: Variant(script, SENTIMENT | dict(kl_coef=kl_coef), seeds=3)
        for script, kl_coef in {"grpo": 0.1, "rloo": 0.04, "ppo": 0.04}.items()
    },
    "encoder-decoder": {"ppo": Variant("ppo", ENCODER_DECODER)},
    "images": {"grpo": Variant("grpo", IMAGES)},
    "teacher": {"grpo": Variant("grpo", TEACHER)},
}


def anywhere(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Whether the right number occurs at all, even among the working."""
    return [float(gold in re.findall(r"\d+", reply)) for reply, gold in zip(completions, answer, strict=True)]


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(experiment: str, folder: Path) -> None:
    if experiment == "arithmetic":
        rows = builtin_tasks.arithmetic(held_out=False)
        chats = ({"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows)
        _write(folder / "arithmetic.jsonl", chats)
    elif experiment == "images":
        subprocess.run([sys.executable, ROOT / "examples/pictures.py", folder], check=True)
