"""Train with TRL under plainrl's flag names, and write a metrics.jsonl in plainrl's format."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import trl
import tyro
from datasets import Dataset
from transformers import TrainerCallback

from benchmark import workloads


@dataclass
class Args:
    script: Literal["grpo", "rloo"]
    model: str
    dataset: Path
    reward: str  # a function of benchmark/workloads.py
    output_dir: Path
    steps: int
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    kl_coef: float
    learning_rate: float
    seed: int
    micro_batch: int  # completions in one forward pass
    continuous_batching: bool = False
    only_sample: bool = False  # end after the first rollout
    save_every: int = 0  # steps between copies of the model, as checkpoint-STEP


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder(TrainerCallback):
    """Times each step from sampling to the optimizer step, as `time/step` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.row: dict[str, float] = {}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.write(state.global_step)

    def write(self, step: int) -> None:
        self.row |= {"step": step, "time/step": now() - self.start}
        if torch.cuda.is_available():
            self.row["memory/peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        with self.path.open("a") as file:
            print(json.dumps(self.row), file=file)


def build(args: Args) -> Any:
    gpu = torch.cuda.is_available()
    settings = dict(
        output_dir=str(args.output_dir),
        max_steps=args.steps,
        num_generations=args.group_size,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.prompts_per_step * args.group_size // args.micro_batch,
        max_completion_length=args.max_new_tokens,
        beta=args.kl_coef,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        seed=args.seed,
        model_init_kwargs={"dtype": torch.float32},
        bf16=gpu,
        use_cpu=not gpu,
        gradient_checkpointing=False,
        disable_dropout=True,
        # TRL pads to a multiple of 128 to please cuDNN. On a CPU that only wastes work.
        pad_to_multiple_of="auto" if gpu else None,
        use_transformers_continuous_batching=args.continuous_batching,
        save_strategy="steps" if args.save_every else "no",
        save_steps=args.save_every,
        save_only_model=True,
        report_to="none",
    )
    if args.script == "grpo":
        kind, config = trl.GRPOTrainer, trl.GRPOConfig(**settings, loss_type="grpo", use_bias_correction_kl=False)
    else:
        kind, config = trl.RLOOTrainer, trl.RLOOConfig(**settings)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    recorder = Recorder(args.output_dir / "metrics.jsonl")

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        stop_id = trainer.processing_class.eos_token_id
        rewards = getattr(workloads, args.reward)(completion_ids=completion_ids, stop_id=stop_id, **columns)
        groups = torch.tensor(rewards).view(-1, args.group_size)
        recorder.row["completion_tokens"] = sum(map(len, completion_ids))
        recorder.row["reward/mean"] = groups.mean().item()
        recorder.row["constant_groups"] = (groups.amax(1) == groups.amin(1)).float().mean().item()
        if args.only_sample:
            recorder.write(step=1)
            raise SystemExit
        return rewards

    rows = Dataset.from_list([json.loads(line) for line in args.dataset.read_text().splitlines()])
    trainer = kind(model=args.model, reward_funcs=reward, args=config, train_dataset=rows, callbacks=[recorder])
    generate = trainer._generate

    def timed_generate(*inputs: Any) -> Any:
        start = now()
        outputs = generate(*inputs)
        recorder.row["time/sample"] = now() - start
        return outputs

    trainer._generate = timed_generate
    return trainer


if __name__ == "__main__":
    build(tyro.cli(Args)).train()
