"""The timed workloads: the model, rows and flags that both trainers get."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

from benchmark.lab.measure import train
from benchmark.lib.command import flags
from benchmark.lib.files import Row, read_jsonl, write_jsonl
from common.extras.answers.tasks import SENTIMENT_MODEL, sentiment
from examples import pictures

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIED = "benchmark/lib/workloads.py:varied"


def read_gsm8k(source: str) -> list[Row]:
    if Path(source).is_file():
        return [json.loads(line) for line in Path(source).read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset(source, "main", split="train"))


def questions(gsm8k: list[Row], folder: Path) -> list[Row]:
    return gsm8k


def after_examples(gsm8k: list[Row], folder: Path) -> list[Row]:
    """The same three solved problems stand before each question."""
    examples = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in gsm8k[-3:])
    return [row | {"question": examples + row["question"]} for row in gsm8k[:-3]]


def openings(gsm8k: list[Row], folder: Path) -> list[Row]:
    return sentiment(held_out=False)


def shapes(gsm8k: list[Row], folder: Path) -> list[Row]:
    pictures.write(folder, "train", 100)
    return read_jsonl(folder / "train.jsonl")


def boxes(gsm8k: list[Row], folder: Path) -> list[Row]:
    return [{"prompt": f"Open box {box}, and then the box that it names.", "box": box} for box in range(100, 1000)]


def open_box(box: int) -> int:
    """Read the number in a box.

    Args:
        box: The box's own number.
    """
    return 100 + box * 37 % 900


def teach_calls(model: str, folder: Path) -> str:
    """The model with Qwen2.5's chat template, fine-tuned until it calls `open_box` twice and then answers."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(folder / "start")
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder / "start")
    rows = []
    for row in boxes([], folder):
        box, messages = row["box"], [{"role": "user", "content": row["prompt"]}]
        for _ in range(2):
            call = {"type": "function", "function": {"name": "open_box", "arguments": {"box": box}}}
            box = open_box(box)
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(box)}]
        messages.append({"role": "assistant", "content": f"It holds {box}."})
        rows.append({"messages": messages, "tools": [get_json_schema(open_box)]})
    inputs = {"model": folder / "start", "dataset": write_jsonl(folder / "calls.jsonl", rows)}
    train(["gpo.py", *flags(**inputs, loss_type="sft", steps=20, prompts_per_step=2, learning_rate=2e-4)], folder)
    return str(folder / "run/model")


def micro_batches(*sizes: int) -> list[Row]:
    return [{"micro_batch": size} for size in sizes]


@dataclass(frozen=True)
class Workload:
    script: str
    flags: Row
    sizes: tuple[int, ...] = (1, 4)  # prompts in the step
    rows: Callable[[list[Row], Path], list[Row]] = questions
    # TRL's settings to try at the first size, or the workload whose best one it gets. Empty if TRL lacks the feature.
    for_trl: list[Row] | str = field(default_factory=list)

    def write_rows(self, gsm8k: str, count: int, seed: int, folder: Path) -> str:
        """Exactly the rows that a run consumes, so the order in which a trainer draws them does not matter."""
        rows = random.Random(seed).sample(self.rows(read_gsm8k(gsm8k), folder), count)
        return write_jsonl(folder / "rows.jsonl", rows)


ONLINE: Row = {"reward": VARIED, "group_size": 8, "max_new_tokens": 48, "kl_coef": 0.04, "learning_rate": 1e-6}
TOOLS = ONLINE | {"tools": "benchmark.lab.workloads:open_box", "max_turns": 3}
IMAGES = ONLINE | {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "group_size": 4, "max_new_tokens": 8}
IMAGES["processor_options"] = '{"do_image_splitting": false}'
REVIEWS = ONLINE | {"model": "distilbert/distilgpt2", "reward": f"model:{SENTIMENT_MODEL}:POSITIVE"}
WORKLOADS = {
    "grpo-48": Workload("grpo", ONLINE, for_trl=micro_batches(1, 2, 4, 8)),
    "grpo-short": Workload("grpo", ONLINE | {"max_new_tokens": 256}, (1, 2), for_trl=micro_batches(1, 2)),
    "grpo-long": Workload("grpo", ONLINE | {"max_new_tokens": 32}, (1, 2), after_examples, micro_batches(1, 2)),
    "rloo": Workload("rloo", ONLINE, for_trl="grpo-48"),
    "ppo": Workload("ppo", ONLINE | {"epochs": 1, "max_grad_norm": 0}, for_trl="grpo-48"),
    "lora": Workload("grpo", ONLINE | {"lora_rank": 16}, for_trl="grpo-48"),
    "sft": Workload("gpo", {"loss_type": "sft"}, (8, 32), for_trl=micro_batches(1, 2, 4, 8)),
    "tools": Workload("grpo", TOOLS, (1, 2), boxes, micro_batches(1, 2)),
    "images": Workload("grpo", IMAGES, (1, 2), shapes, micro_batches(1, 4)),
    "encoder-decoder": Workload("grpo", ONLINE | {"model": "google/flan-t5-small"}, (2, 8)),
    "reward-model": Workload("grpo", REVIEWS | {"max_new_tokens": 20}, (2, 8), openings, micro_batches(4, 8, 16)),
    "evaluation": Workload("grpo", ONLINE | {"group_size": 2, "kl_coef": 0}, (8, 32), for_trl=[{"only_sample": True}]),
}
