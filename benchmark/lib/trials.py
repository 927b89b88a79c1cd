"""Run a script for a few steps on a tiny task, and record what each step gave its optimizer."""

import os
import random
import signal
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from benchmark.lib import tiny
from benchmark.lib.files import Row, write_jsonl
from benchmark.lib.processes import Ended, as_main, fork
from benchmark.lib.scripts import own_files, skippers
from common import Batch, Meter, Run, ranks
from common.episodes import Episode
from common.policy import Policy

STEPS, LONGEST, HELD_OUT = 4, 12, 17
PATIENCE = 120  # seconds for a run, which takes about two


def reward(completion_ids: list[list[int]], level: list[float | None], **_: Any) -> list[float | None]:
    """0, 0.5, 1 or sometimes None, by a hash of the tokens. A row with a `level` gives all its completions that."""
    hashed = [(0, 0, 0.5, 0.5, 1, 1, None)[zlib.crc32(bytes(ids)) % 7] for ids in completion_ids]
    return [score if same is None else same for score, same in zip(hashed, level, strict=True)]


def environment(messages: list[Row], row: Row) -> list[Row] | None:
    """Some episodes get another turn."""
    return [{"role": "user", "content": row["answer"]}] if len(messages[-1]["content"]) % 2 else None


def write_task(folder: Path) -> None:
    """Two models, nine rows to train on and more to evaluate. Any seven training rows have one of equal rewards."""
    for seed, name in enumerate(("policy", "other")):
        tiny.build("llama", folder / name, seed)
    rng = random.Random(0)
    prompts: list[Row] = []
    groups: list[Row] = []
    for number, level in enumerate([0.0, 0.0, 1.0, *[None] * (6 + HELD_OUT)]):
        row = {"prompt": f"add {'1+' * number}2=", "answer": str(number + 2)}
        texts = ["".join(rng.choices("abcdefgh12345", k=rng.randint(1, LONGEST - 2))) for _ in range(3 + number % 4)]
        rewards = [(number + i) % 3 / 2 if level is None else level for i in range(len(texts))]
        prompts.append(row | {"level": level})
        groups.append(row | {"completions": [*texts, "unscored"], "rewards": [*rewards, None]})
    for name, rows in {"prompts": prompts, "groups": groups}.items():
        write_jsonl(folder / f"{name}.jsonl", rows[:-HELD_OUT])
        write_jsonl(folder / f"held-out-{name}.jsonl", rows[-HELD_OUT:])


def rows_file(own: Row) -> str:
    return "prompts.jsonl" if "reward" in own else "groups.jsonl"


def task_flags(folder: Path, own: Row) -> Row:
    """What replaces a script's `own` flags: its model, data, reward, sizes and files. The algorithm's flags stay."""
    values: Row = {"model": folder / "policy", "dataset": folder / rows_file(own)}
    values |= {"reward": "none" if own.get("reward") == ["none"] and not own.get("env") else f"{__name__}:reward"}
    values |= {name: folder / "other" for name in ("reference", "teacher") if own.get(name)}
    values |= {"env": f"{__name__}:environment"} if own.get("env") or own.get("tools") else {}
    values |= {"steps": STEPS, "prompts_per_step": 7, "max_new_tokens": LONGEST, "max_prompt_tokens": 1024}
    # Clipping would hide a gradient's scale, and a long warm-up would keep the policy equal to its reference.
    values |= {"learning_rate": 1e-3, "max_grad_norm": 0, "warmup_steps": min(own.get("warmup_steps", 0), 2)}
    values |= {"precision": "float32", "parallel": "ddp", "micro_batch_tokens": 100_000, "fast_path": True}
    values |= dict.fromkeys(("tools", "reward_weights", "eval_dataset", "stop"), [])
    values |= dict.fromkeys(("prompt", "system_prompt", "answer_column", "shard_size", "eval_prompts", "export_dtype"))
    values |= dict.fromkeys(("eval_temperature", "eval_max_new_tokens"))
    values |= {
        "minibatches": min(own.get("minibatches", 1), 4),
        "eval_samples": 1,
        "holdout": 0,
        "save_every": 0,
        "export_every": 0,
    }
    values |= dict.fromkeys(("cpu_offload", "load_in_4bit", "compile", "merge_lora"), False)
    values |= dict.fromkeys(("track", "profile", "resume"), False)
    values |= dict.fromkeys(("chat_template_kwargs", "processor_options"), "")
    return {name: value for name, value in values.items() if name in own}


@dataclass
class Step:
    """Each tensor is flat, over the weights of one optimizer step."""

    completions: list[list[int]] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    updates: list[Tensor] = field(default_factory=list)
    skipped: bool = False  # for a gradient that was not finite


@dataclass
class Trial:
    steps: dict[int, Step] = field(default_factory=dict)  # those that were finished, by their numbers
    evaluated: dict[int, int] = field(default_factory=dict)  # for each evaluation's step, its different prompts
    lines: set[tuple[str, int]] = field(default_factory=set)  # the file and number of the user's lines that ran


class Recorder:
    """It watches a script from outside, through torch's optimizer hooks and the methods of `Run`."""

    def __init__(self, stop_after: int | None, skip_zeros: bool) -> None:
        self.stop_after, self.skip_zeros = stop_after, skip_zeros
        self.trial, self.current = Trial(), Step()
        self.read: set[str] = set()  # the held-out prompts that a model has read since the last log

    def flat(self, optimizer: torch.optim.Optimizer, gradients: bool) -> Tensor:
        parts = [weight for group in optimizer.param_groups for weight in group["params"]]
        if gradients:
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parts]
        return torch.cat([ranks.whole(part.detach()).flatten() for part in parts])

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.current.gradients.append(self.flat(optimizer, gradients=True))
        self.current.updates.append(-self.flat(optimizer, gradients=False))

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.current.updates[-1] += self.flat(optimizer, gradients=False)

    def trace(self, frame: FrameType, *_: Any) -> Any:
        self.trial.lines.add((frame.f_code.co_filename, frame.f_lineno))
        return self.trace

    def run(self, words: list[str]) -> Trial:
        start, log, stop_if_asked, batches = Run.__init__, Run.log, Run.stop_if_asked, Policy.micro_batches

        def starting(run: Run, script_file: str, *rest: Any, **named: Any) -> None:
            for scope in [] if self.skip_zeros else skippers(script_file):
                scope["SKIP_ZERO_ADVANTAGE"] = False
            start(run, script_file, *rest, **named)

        def reading(policy: Policy, episodes: Sequence[Episode], *rest: Any, **named: Any) -> list[Batch]:
            self.read |= {episode.prompt.id for episode in episodes if episode.prompt.held_out}
            return batches(policy, episodes, *rest, **named)

        def logging(run: Run, step: int, meter: Meter) -> None:
            log(run, step, meter)
            # Fine-tuning has no completions to describe, so what counts there is what the model has read.
            if scored := {episode.prompt.id for episode in meter.held_out} or self.read:
                self.trial.evaluated[step], self.read = len(scored), set()
            skipped = bool(meter.result().get("skipped_updates"))
            if step and (meter.episodes or self.current.gradients or skipped):
                self.current.completions, self.current.skipped = [episode.ids for episode in meter.episodes], skipped
                self.trial.steps[step], self.current = self.current, Step()

        def stopping(run: Run, after: int) -> None:
            stop_if_asked(run, after)
            if after == self.stop_after:  # so the signal arrives in the next step, as most do
                os.kill(os.getpid(), signal.SIGTERM)

        torch.set_num_threads(1)
        register_optimizer_step_pre_hook(self.before_update)
        register_optimizer_step_post_hook(self.after_update)
        with (
            patch.multiple(Run, __init__=starting, log=logging, stop_if_asked=stopping),
            patch.object(Policy, "micro_batches", reading),
        ):
            files = own_files(words[0])
            sys.settrace(lambda frame, *_: self.trace if frame.f_code.co_filename in files else None)
            try:
                as_main(words)
            except SystemExit as stop:
                diverged = any(step.skipped for step in self.trial.steps.values())
                if stop.code and stop.code != 128 + signal.SIGTERM and not diverged:
                    raise
        return self.trial


def trial(words: list[str], ranks: int | None = None, stop_after: int | None = None, skip_zeros: bool = True) -> Ended:
    """Its `value` is the Trial."""
    call = partial(Recorder(stop_after, skip_zeros).run, words)
    return fork(call, ranks=ranks, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=PATIENCE)
