"""Train with TRL under a script's flags: `python -m benchmark.trl_peer --script grpo [flags of grpo.py]`.

TRL gets the prompts that the script would draw, in its order, and any of its rewards. The run's folder has our layout.
"""

import argparse
import gc
import importlib
import itertools
import json
from dataclasses import asdict, dataclass, make_dataclass
from typing import Any

import torch
import tyro
from datasets import Dataset
from transformers import LogitsProcessorList, TrainerCallback

from benchmark.lib import trl_ppo, workloads
from benchmark.lib.files import Row
from common import Meter, Run
from common.chat.images import open_images
from common.chat.messages import as_messages
from common.chat.user_code import load_function
from common.episodes import Episode
from common.errors import UserError, require
from common.flags import spelled
from common.run.metrics import now

# The flags that reach TRL. Any other must keep its default.
SHARED = """model chat_template dataset prompt system_prompt answer_column reward reward_weights conversational
    output_dir steps prompts_per_step group_size max_new_tokens temperature seed kl_coef epochs clip_low clip_high
    micro_batch learning_rate lr_schedule warmup_steps adam_betas weight_decay max_grad_norm eval_prompts
    export_every"""
GROUPED = "minibatches top_k top_p continuous_batching only_sample skewed pass_positions lora_rank processor_options"
TRANSLATED = {
    "grpo": f"{SHARED} {GROUPED} loss_type scale_rewards cispo_cap mask_truncated tools max_turns".split(),
    "rloo": f"{SHARED} {GROUPED} normalize_advantages".split(),
    "ppo": f"{SHARED} gamma gae_lambda value_coef value_clip value_lr_factor".split(),
    "gpo": [name for name in SHARED.split() if name != "kl_coef"] + ["loss_type"],  # only for fine-tuning
}


@dataclass(kw_only=True)
class PeerFlags:
    micro_batch: int | None = None  # completions in one of TRL's forward passes; by default a whole minibatch
    continuous_batching: bool = False  # TRL's use_transformers_continuous_batching
    only_sample: bool = False  # end after the first rollout
    skewed: bool = False  # end the completions at `workloads.skewed_lengths`
    pass_positions: bool = False  # correct the positions of padded prompts in TRL's training, which GPT-2 needs


def flags_of(script: str) -> Any:
    return make_dataclass("Args", [], bases=(PeerFlags, importlib.import_module(script).Args), kw_only=True)


class Recorder(TrainerCallback):
    """Holds the prompts, scores TRL's completions, and writes each rollout's metrics and exports."""

    def __init__(self, script: str, args: Any) -> None:
        defaults = asdict(type(args)())
        ours = [name for name, x in asdict(args).items() if name not in TRANSLATED[script] and x != defaults[name]]
        require(not ours, f"The TRL peer has no translation of {', '.join(map(spelled, ours))}.")
        args.check()
        self.args, self.step, self.meter = args, 0, Meter()
        self.run = run = Run(__file__, args, output_dir=args.output_dir, steps=args.steps)
        self.task = importlib.import_module(script).make_task(args, run.started)
        draw = self.task.next_groups if script == "gpo" else self.task.next_prompts
        self.script, self.drawn = script, [draw(args.prompts_per_step) for _ in range(args.steps)]
        self.turns: list[tuple[list[int], list[Row]]] = []  # with tools, each completion's mask and messages
        run.identify(dataset=self.task.fingerprint)
        run.folder.mkdir(parents=True, exist_ok=True)
        (run.folder / "config.json").write_text(json.dumps(run.record.config | {"script": f"trl-{script}"}, indent=2))

    def new_episodes(self) -> list[Episode]:
        return [Episode(prompt) for prompt in self.drawn[self.step] for _ in range(self.args.group_size)]

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        episodes = self.new_episodes()
        for episode, ids in zip(episodes, completion_ids, strict=True):
            episode.extend(ids, chosen=True)
            episode.finished = self.task.tokenizer.stops(episode)
        if self.turns:  # TRL has run the tools
            for episode, (mask, messages) in zip(episodes, self.turns, strict=True):
                episode.chosen, episode.turns = [*map(bool, mask)], messages
        else:
            self.task.respond(episodes)
        self.task.score(episodes, self.step + 1)
        self.meter.describe(episodes)
        if self.args.only_sample:
            self.write({})
            raise SystemExit
        return [episode.reward for episode in episodes]

    def write(self, logs: Row) -> None:
        if self.script == "gpo":
            self.meter.describe([episode for group in self.drawn[self.step] for episode in group])
        self.step += 1
        self.meter.set({"time/step": now() - self.start} | {x: logs[x] for x in ("entropy", "kl") if x in logs})
        with (self.run.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": self.step} | self.meter.result()), file=file)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_log(self, *_: Any, logs: Row, model: Any, **__: Any) -> None:
        """TRL logs after a rollout's last update, and once more at the end."""
        if self.step < self.args.steps:
            self.write(logs)
            if self.args.export_every and self.step % self.args.export_every == 0:
                getattr(model, "policy", model).save_pretrained(self.run.folder / f"models/step-{self.step:06d}")
            self.meter, self.start = Meter(), now()


def training_settings(args: Any, recorder: Recorder) -> Row:
    """What all of TRL's trainers take."""
    if recorder.script == "gpo":
        minibatch, updates = args.prompts_per_step, 1
    else:
        minibatch, updates = args.prompts_per_step * args.group_size // args.minibatches, args.epochs * args.minibatches
    micro_batch = args.micro_batch or minibatch
    require(minibatch % micro_batch == 0, f"--micro-batch must divide a minibatch's {minibatch} completions.")
    return dict(
        output_dir=str(recorder.run.folder),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=minibatch // micro_batch,
        learning_rate=args.learning_rate,
        lr_scheduler_type=args.lr_schedule.replace("constant", "constant_with_warmup"),
        warmup_steps=args.warmup_steps * updates,
        adam_beta1=args.adam_betas[0],
        adam_beta2=args.adam_betas[1],
        weight_decay=args.weight_decay,
        max_grad_norm=args.max_grad_norm,
        seed=args.seed,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )


def add_positions(_: Any, inputs: Any, named: Row) -> tuple[Any, Row]:
    """TRL pads prompts on the left. It samples with positions that skip the padding, but trains without them."""
    if named.get("position_ids") is None:
        named["position_ids"] = (named["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    return inputs, named


def end_at(lengths: list[int], model: Any, end: int) -> None:
    """Make `generate` choose the end token at each row's length."""
    generate, last_places = model.generate, torch.tensor(lengths, device=model.device) - 1

    def ending(*inputs: Any, **named: Any) -> Any:
        places = itertools.count()

        def force(_: Any, scores: torch.Tensor) -> torch.Tensor:
            scores[:, end] += 1e4 * (last_places == next(places))
            return scores

        return generate(*inputs, logits_processor=LogitsProcessorList([force]), **named)

    model.generate = ending


def group_trainer(script: str, args: Any, recorder: Recorder, rewards: Any = None, **changes: Any) -> Any:
    """TRL's GRPOTrainer or RLOOTrainer. `rewards` replace our summed reward, and `changes` override its settings."""
    import trl  # only now, because PPO needs another version

    settings = training_settings(args, recorder) | dict(
        max_steps=args.steps * args.epochs * args.minibatches,
        logging_steps=args.epochs * args.minibatches,
        generation_batch_size=args.prompts_per_step * args.group_size,
        num_generations=args.group_size,
        num_iterations=args.epochs,
        max_completion_length=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        beta=args.kl_coef,
        epsilon=args.clip_low,
        epsilon_high=args.clip_high,
        model_init_kwargs={"dtype": torch.float32},
        shuffle_dataset=False,
        disable_dropout=True,
        pad_to_multiple_of=None,  # TRL pads to a multiple of 128 for cuDNN's attention, which `main` turns off
        use_transformers_continuous_batching=args.continuous_batching,
    )
    if script == "rloo":
        kind, config = trl.RLOOTrainer, trl.RLOOConfig
        settings |= dict(normalize_advantages=args.normalize_advantages)
    else:
        kind, config = trl.GRPOTrainer, trl.GRPOConfig
        settings |= dict(
            loss_type=args.loss_type.replace("gspo", "grpo"),
            importance_sampling_level="sequence" if args.loss_type == "gspo" else "token",
            epsilon_high=args.cispo_cap if args.loss_type == "cispo" else args.clip_high,
            scale_rewards=args.scale_rewards,
            mask_truncated_completions=args.mask_truncated,
            use_bias_correction_kl=False,
        )
    prompts = [prompt for step in recorder.drawn for prompt in step]
    contents = [prompt.content for prompt in prompts]
    if recorder.task.tokenizer.templated:
        system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        contents = [[*system, *as_messages(content)] for content in contents]
    columns: Row = {"prompt": contents}
    options: Row = {"callbacks": [recorder]}
    if any(prompt.images for prompt in prompts):
        columns["images"] = [open_images(prompt.images) for prompt in prompts]
        options["processing_class"] = recorder.task.tokenizer.processor
    if args.tools:  # TRL's limit is for all turns together
        options["tools"] = [*map(load_function, args.tools)]
        settings["max_completion_length"] *= args.max_turns
        settings["max_tool_calling_iterations"] = args.max_turns - 1
    rows = Dataset.from_dict(columns)
    if args.lora_rank:
        from peft import LoraConfig

        rank = args.lora_rank
        options["peft_config"] = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
    trainer = kind(args.model, rewards or recorder.reward, config(**settings | changes), rows, **options)
    if recorder.task.tokenizer.reads_images and not args.lora_rank:  # our scripts do not train the vision side
        trainer.model.requires_grad_(False)
        for part in (trainer.model.get_decoder(), trainer.model.get_output_embeddings()):
            part.requires_grad_(True)
    if args.pass_positions:
        for model in filter(None, (trainer.model, trainer.ref_model)):
            model.base_model.register_forward_pre_hook(add_positions, with_kwargs=True)
    if args.skewed:
        lengths = workloads.skewed_lengths(args.prompts_per_step * args.group_size, args.max_new_tokens)
        end_at(lengths, trainer.model, trainer.processing_class.eos_token_id)
    generate = trainer._generate

    def timed_generate(prompts: Any) -> Any:
        with recorder.meter.time("sample"):
            prompt_ids, *rest = generate(prompts)
        ours = [list(episode.prompt.ids) for episode in recorder.new_episodes()]
        require(prompt_ids == ours, "TRL turns these prompts into other tokens than plainrl does.")
        if args.tools:
            _, masks, messages, *_ = rest
            recorder.turns = [*zip(masks, messages, strict=True)]
        return prompt_ids, *rest

    trainer._generate = timed_generate
    return trainer


def fine_tuner(args: Any, recorder: Recorder) -> Any:
    """TRL's SFTTrainer, on our tokens."""
    import trl

    require(args.loss_type == "sft", "TRL has no GPO. Pass --loss-type sft to compare fine-tuning.")
    groups = [group for step in recorder.drawn for group in step]
    require(all(len(group) == 1 for group in groups), "The TRL peer fine-tunes on one completion for each row.")
    rows = [{"input_ids": e.sequence, "completion_mask": [False] * len(e.prompt.ids) + e.chosen} for (e,) in groups]
    config = trl.SFTConfig(
        **training_settings(args, recorder),
        max_steps=args.steps,
        logging_steps=1,
        max_length=None,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": torch.float32},
        pad_to_multiple_of=None,
    )
    return trl.SFTTrainer(args.model, config, train_dataset=Dataset.from_list(rows), callbacks=[recorder])


def main(script: str, args: Any) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # as our scripts do: it makes a new plan for each shape
    torch.manual_seed(args.seed)  # TRL makes an adapter before it sets its seed
    recorder = Recorder(script, args)
    if script == "ppo":
        trainer = trl_ppo.trainer(args, recorder, training_settings(args, recorder))
    elif script == "gpo":
        trainer = fine_tuner(args, recorder)
    else:
        trainer = group_trainer(script, args, recorder)
    gc.freeze()  # as our scripts do; TRL's PPO collects twice a step
    trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--script", choices=TRANSLATED, required=True)
    chosen, words = parser.parse_known_args()
    try:
        main(chosen.script, tyro.cli(flags_of(chosen.script), args=words))
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
