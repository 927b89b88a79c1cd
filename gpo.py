"""Grouped Policy Optimization: GRPO offline, on completions that are already written and scored
(Vikhr models, https://github.com/VikhrModels/effective_llm_alignment).

    A_i  = (r_i - mean(r)) / std(r)                                   within a group of any size
    loss = mean over the step's tokens of  -p * A_i + kl_coef * k3

where p is the token's probability. This is GRPO with the old probability fixed at 1 and no clip.

Its weakness: a token's gradient is scaled by p. That bounds the loss, so bad tokens are left alone once they
are unlikely, but the unlikely tokens of a good completion barely learn. `--loss-type log_probability` uses
log p instead, which reaches those tokens but has no lower bound. The data does not come from the policy, so
k3 is a penalty for drifting on these tokens and no estimate of the KL.

`--loss-type sft` is supervised fine-tuning: log p with an advantage of 1, which is the cross-entropy of the assistant's
tokens. It trains on demonstrations, or on the best completions of scored data.

Departures from the published trainer: all tokens have the same weight, unless `--divide-by-length` is set. A step
averages several groups, groups are shuffled for each epoch, and no end token follows a prompt or a completion
that was cut.

    torchrun gpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic

Shapes: G completions in a group, B in the step, N tokens in the step, n in one micro-batch.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import (
    Group,
    Meter,
    OfflineTask,
    Run,
    Tokenizer,
    check_merge,
    check_sharding,
    fit_to_memory,
    held_out_sets,
    launch,
    ranks,
    timed,
)
from common.console import say
from common.episodes import Episode, token_owners
from common.errors import require
from common.flags import Betas, Fixed, NonNegative, Positive, Seed, check_ranges, warn_if_set
from common.policy import Policy, Scorer, Settings, SpeedUp


@dataclass(kw_only=True)
class Args:
    """Train a language model with GPO on scored completions, or fine-tune it on demonstrations."""

    # A type such as Positive[int] gives a flag its range. A Fixed flag cannot change on a resume.

    # What most runs set
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hugging Face Hub id or a local folder
    dataset: tuple[str, ...] = ("arithmetic",)  # arithmetic, sentiment, files, or hub ids as ID[:CONFIG[:SPLIT]]
    output_dir: str | None = None  # by default a new folder in runs/; one that holds a run needs --resume
    steps: NonNegative[int] = 30  # in total, with those before a resume; 0 only evaluates
    learning_rate: NonNegative[float] = 1e-5  # AdamW's peak learning rate

    # The objective
    loss_type: Literal["probability", "log_probability", "sft"] = "probability"  # sft is supervised fine-tuning
    divide_by_length: bool = False  # average each completion's tokens first, as the source does; it can collapse
    kl_coef: NonNegative[float] = 0.0  # weight of the KL to the reference; 0 builds no reference
    reference: Fixed[str | None] = None  # the KL's reference model; by default the starting policy

    # Data. There is no --reward, because the data has the scores.
    prompts_per_step: Positive[int] = 8  # each gives one group of completions; counted over all ranks
    max_new_tokens: Positive[int] = 1024  # longer completions are cut, and get no end token
    answer_column: str | None = None  # the column of the gold answer, or a dotted path such as meta.gold
    seed: Fixed[Seed] = 0  # decides the order of the prompts, and every random number

    # Prompts
    prompt: str | None = None  # a template over columns, such as "Solve: {question}"
    system_prompt: str | None = None  # a system message for every prompt
    max_prompt_tokens: Positive[int] = 1024  # longer training prompts are dropped
    chat_template: bool = True  # render prompts with the tokenizer's chat template, if it has one
    chat_template_kwargs: str = ""  # JSON variables for the template; a column of that name overrides them
    processor_options: str = ""  # JSON options for an image-text model's processor

    # Evaluation
    eval_dataset: tuple[str, ...] = ()  # held-out data; a built-in task has its own
    holdout: Fixed[NonNegative[int]] = 0  # move this many distinct prompts from training to evaluation
    eval_every: NonNegative[int] = 20  # steps between evaluations; 0 evaluates only at the start and at the end
    eval_prompts: Positive[int | None] = None  # evaluate on a fixed sample of this many rows from each set

    # The optimizer
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    warmup_steps: NonNegative[int] = 0  # steps over which the learning rate rises to its peak
    adam_betas: Betas = (0.9, 0.999)  # AdamW's beta1 and beta2
    weight_decay: NonNegative[float] = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: NonNegative[float] = 1.0  # the gradient is clipped to this norm; 0 does not clip

    # The model
    lora_rank: Fixed[NonNegative[int]] = 0  # train a LoRA adapter of this rank; 0 trains all weights
    lora_alpha: Fixed[Positive[float | None]] = None  # the adapter is scaled by alpha / rank; by default 2 * rank
    lora_targets: Fixed[tuple[str, ...]] = ()  # modules to adapt; by default linear layers, except routers and experts
    load_in_4bit: Fixed[bool] = False  # hold the model under the adapter in 4 bits (QLoRA)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the computation; auto is bfloat16 on a GPU
    trust_remote_code: bool = False  # run Python code that comes with a model

    # Speed and memory. These change the result only by rounding.
    parallel: Literal["ddp", "fsdp"] = "ddp"  # copy the model to every rank, or shard it
    shard_size: Positive[int | None] = None  # FSDP shards over this many ranks and replicates across such groups
    cpu_offload: bool = False  # FSDP keeps weights and optimizer state on the CPU
    micro_batch_tokens: Positive[int | None] = None  # in a forward pass; the default suits the device
    activation_checkpointing: bool = False  # compute each layer again in the backward pass
    fast_path: bool = True  # use common/fast; without it, the stock model runs on padded rows
    compile: bool = False  # compile the layers for training

    # Checkpoints, exports and logs
    resume: bool = False  # continue the run in --output-dir, if any, with its flags and its newest checkpoint
    save_every: NonNegative[int] = 0  # steps between checkpoints; it also saves every 15 minutes and at the end
    keep_checkpoints: Positive[int] = 2  # how many checkpoints to keep; older ones are deleted
    export_every: NonNegative[int] = 0  # also export the model to models/ every this many steps; 0 never does
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None  # dtype of the export; by default float32
    merge_lora: bool = False  # export the whole model, with the adapter merged in
    track: bool = False  # also log the metrics to Weights & Biases
    profile: bool = False  # write a torch profiler trace of the second step, to trace-rankN.json
    config: str | None = None  # take defaults from a run's config.json, or a TOML or JSON file of flags

    def check(self) -> None:
        """Refuse flags that cannot work together, and warn of those that would have no effect."""
        check_ranges(self)
        check_sharding(self.parallel, self.shard_size, self.cpu_offload, self.load_in_4bit)
        if self.merge_lora:
            check_merge(self.model, self.trust_remote_code, self.lora_rank)
        require(self.prompts_per_step <= 2**20, "--prompts-per-step must be at most 1,048,576.")
        require(self.kl_coef or not self.reference, "--reference has no effect with --kl-coef 0. Set a coefficient.")
        if not self.lora_rank:
            warn_if_set(self, ["lora_alpha"], "there is no --lora-rank")
        if self.loss_type != "sft":
            warn_if_set(self, ["answer_column"], "only --loss-type sft trains on answers")


# --- The objective ----------------------------------------------------------------------------------------------------


def group_advantages(rewards: Tensor) -> Tensor:
    """[G] how far each reward is above its group's mean, divided by the population std."""
    if rewards.max() == rewards.min():  # exactly 0, which rounding would spoil
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)


def rewards_of(group: Group) -> Tensor:
    return torch.tensor([episode.reward for episode in group], dtype=torch.float64)


@dataclass
class Experience:
    """Groups, ready to train on."""

    episodes: list[Episode]
    tokens: dict[str, Tensor]  # [N] each; the loss gets slices of them as keyword arguments


@timed
def prepare(reference: Scorer | None, groups: Sequence[Group], args: Args, meter: Meter) -> Experience:
    """From scored groups to the inputs of the loss."""
    episodes = [episode for group in groups for episode in group]
    if args.loss_type == "sft":  # every completion is one to imitate
        by_group = [torch.ones(len(group)) for group in groups]
    else:
        by_group = [group_advantages(rewards_of(group)) for group in groups]
    advantages = torch.cat(by_group)  # [B]
    owner = token_owners(episodes)  # [N] the completion that each token belongs to
    # The weights count the whole step, so how it is split over micro-batches and ranks cannot matter.
    weights = [1 / len(owner)] * len(episodes)
    if args.divide_by_length:
        weights = [1 / (len(groups) * len(group) * episode.length) for group in groups for episode in group]
    tokens = {"advantage": advantages[owner].float(), "weight": torch.tensor(weights)[owner]}
    tokens = {name: flat.to(ranks.device()) for name, flat in tokens.items()}
    if reference:
        tokens["ref_logp"] = reference.log_probs(episodes)
    report(by_group, meter)  # only metrics
    return Experience(episodes, tokens)


# Without a KL term, a group of equal rewards gets no gradient from the loss below, so `make_task` drops it.
# Set this to False if you add a term that needs no advantage, such as an entropy bonus.
SKIP_ZERO_ADVANTAGE = True


def gpo_loss(
    logp: Tensor, args: Args, advantage: Tensor, weight: Tensor, ref_logp: Tensor | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """One micro-batch's share of the loss. Every tensor is [n]."""
    probability = logp.exp()
    loss = -(probability if args.loss_type == "probability" else logp) * advantage
    stats = {"probability": probability}
    if ref_logp is not None:
        gap = (ref_logp - logp).clamp(max=20)  # bounded, so that it cannot overflow
        stats["kl"] = gap.expm1() - gap  # k3
        loss = loss + args.kl_coef * stats["kl"]
    return (weight * loss).sum(), stats


# --- The update, on any number of ranks -------------------------------------------------------------------------------


def wrap(policy: Policy, others: Sequence[Scorer | None], args: Args) -> nn.Module:
    """Put the policy and any frozen models on this rank's device, whole or in shards."""
    models = [model for model in (policy, *others) if isinstance(model, Policy)]
    if args.parallel == "fsdp":
        options: dict[str, Any] = {
            "mesh": ranks.mesh(args.shard_size),
            "mp_policy": MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(torch.cuda.is_available()) if args.cpu_offload else OffloadPolicy(),
        }
        for model in models:
            for module in (*model.blocks(), model):
                fully_shard(model.loaded(module), reshard_after_forward=True, **options)
        return policy
    for model in models:
        model.to(ranks.device())
    if ranks.world_size() == 1:
        return policy
    for weight in policy.parameters():  # DDP turns these into views of its buckets, so there is no second copy
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    # find_unused_parameters also keeps DDP's sums in one order, which an exact resume needs.
    return DDP(policy, find_unused_parameters=True, gradient_as_bucket_view=True)


def learning_rate(step: int, args: Args) -> float:
    """For a step counted from 1. A decay reaches 0 just after the last step, so that no step is wasted."""
    if step <= args.warmup_steps:
        return args.learning_rate * step / args.warmup_steps
    progress = (step - args.warmup_steps - 1) / (args.steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.learning_rate * decay[args.lr_schedule]


def optimizer_step(policy: Policy, optimizer: torch.optim.Optimizer, args: Args, meter: Meter, step: int) -> None:
    norm = ranks.whole(nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf))
    rate = learning_rate(step, args)
    for group in optimizer.param_groups:
        group["lr"] = rate
    if norm.isfinite():  # one overflow would otherwise ruin the weights for good
        optimizer.step()
    optimizer.zero_grad(set_to_none=args.parallel == "fsdp" or ranks.world_size() == 1)  # DDP's views must stay
    meter.gradient(norm, rate)


@timed
def update(
    model: nn.Module,
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    experience: Experience,
    args: Args,
    meter: Meter,
    step: int,
) -> None:
    batches = policy.micro_batches(experience.episodes)
    for batch in batches:
        ranks.stop_if_interrupted()  # only before the step's first optimizer step
        inputs = {name: flat[batch.index] for name, flat in experience.tokens.items()}
        # DDP exchanges gradients only after the last micro-batch.
        with model.no_sync() if isinstance(model, DDP) and batch is not batches[-1] else nullcontext():
            logp, entropy = model(batch)
            loss, stats = gpo_loss(logp, args, **inputs)  # adding a term? See SKIP_ZERO_ADVANTAGE
            (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
        meter.average(stats | {"entropy": entropy})
        meter.add("loss", loss)
    optimizer_step(policy, optimizer, args, meter, step)


# --- From the flags to the run's parts --------------------------------------------------------------------------------


def fast_path(args: Args) -> SpeedUp | None:
    """Packed rows, a paged sampler and CPU kernels. They only add speed, so common/fast may be deleted."""
    if not args.fast_path:
        return None
    try:
        from common.fast.path import FastPath
    except ModuleNotFoundError as error:
        say(f"The run will be slower, because common/fast is missing: {error}")
        return None
    return FastPath()


def make_run(args: Args) -> Run:
    """The run's folder. It keeps the flags, as config.json, and a copy of the code."""
    return Run(
        __file__,
        args,
        output_dir=args.output_dir,
        steps=args.steps,
        resume=args.resume,
        keep_checkpoints=args.keep_checkpoints,
        export_dtype=args.export_dtype,
        merge_lora=args.merge_lora,
        track=args.track,
        profile=args.profile,
    )


def make_task(args: Args, now: datetime) -> OfflineTask:
    """Read and tokenize the data. `now` is the time that a chat template may write."""
    tokenizer = Tokenizer(
        args.model,
        trust_remote_code=args.trust_remote_code,
        chat_template=args.chat_template,
        chat_template_kwargs=args.chat_template_kwargs,
        processor_options=args.processor_options,
        now=now,
    )
    return OfflineTask(
        tokenizer,
        dataset=args.dataset,
        prompt=args.prompt,
        system_prompt=args.system_prompt,
        answer_column=args.answer_column,
        max_prompt_tokens=args.max_prompt_tokens,
        max_new_tokens=args.max_new_tokens,
        eval_dataset=args.eval_dataset,
        eval_prompts=args.eval_prompts,
        holdout=args.holdout,
        seed=args.seed,
        keep_constant_groups=bool(args.kl_coef) or not SKIP_ZERO_ADVANTAGE or not args.steps,
        demonstrations=args.loss_type == "sft",
    )


def make_settings(args: Args, task: OfflineTask, speed_up: SpeedUp | None) -> Settings:
    """How the policy and any frozen models are loaded and run."""
    return Settings(
        lora_rank=args.lora_rank,
        lora_alpha=args.lora_alpha,
        lora_targets=args.lora_targets,
        load_in_4bit=args.load_in_4bit,
        precision=args.precision,
        micro_batch_tokens=args.micro_batch_tokens,
        activation_checkpointing=args.activation_checkpointing,
        compile=args.compile,
        fast_path=speed_up,
        sharded=args.parallel == "fsdp",
        trains=args.steps > 0,
        **task.sizes,  # the longest episode, and whatever else decides the memory
    )


# --- The run ----------------------------------------------------------------------------------------------------------


def report(advantages: Sequence[Tensor], meter: Meter) -> None:
    constant = [not group.any() for group in advantages]
    meter.spread("advantage", torch.cat(list(advantages)))
    meter.set({"constant_groups": sum(constant) / len(constant)})
    meter.idle = all(constant)


def ranking_accuracy(likelihoods: Sequence[Tensor], rewards: Sequence[Tensor]) -> Tensor:
    """Of all pairs in a group whose rewards differ, the share in which the better is likelier. Ties count half."""
    margins = [(ours[:, None] - ours)[true[:, None] > true] for ours, true in zip(likelihoods, rewards, strict=True)]
    return (torch.cat(margins).sign().mean() + 1) / 2


def evaluate(policy: Policy, reference: Scorer | None, task: OfflineTask, args: Args, meter: Meter) -> None:
    """The held-out loss. Scored groups are also ranked by mean token log-probability, and the first is described."""
    if not task.held_out:
        return
    sets = held_out_sets([group[0].prompt for group in task.held_out])  # all the groups, and then each set's
    for prefix, numbers in sets.items():
        with meter.time("eval"):
            groups = [task.held_out[i] for i in numbers]
            experience = prepare(reference, groups, args, Meter())
            logp = policy.log_probs(experience.episodes)  # [N]
            meter.set({f"{prefix}loss": gpo_loss(logp, args, **experience.tokens)[0]})
            if args.loss_type == "sft":  # demonstrations have no rewards to rank by
                continue
            means = [tokens.mean() for tokens in logp.cpu().split([episode.length for episode in experience.episodes])]
            likelihoods = torch.stack(means).split([len(group) for group in groups])  # [G] for each group
            accuracy = ranking_accuracy(likelihoods, [rewards_of(group) for group in groups])
            # The ranking can be right while the best completion is very unlikely.
            best = [int(rewards_of(group).argmax()) for group in groups]
            totals = [ours[i] * group[i].length for ours, group, i in zip(likelihoods, groups, best, strict=True)]
            meter.set({f"{prefix}ranking_accuracy": accuracy})
            meter.set({f"{prefix}best_log_probability": torch.stack(totals).mean()})
            if prefix == "eval/":
                favourites = [group[ours.argmax()] for group, ours in zip(groups, likelihoods, strict=True)]
                meter.describe(favourites, held_out=True)


def due(step: int, every: int) -> bool:
    return step > 0 and every > 0 and step % every == 0


def main(args: Args) -> None:
    """On Ctrl-C, SIGTERM or a closed terminal, the run saves a checkpoint of its last finished step and exits.

    A step is abandoned between two micro-batches, unless it has already changed the weights. Then it is finished first.
    """
    args.check()
    torch.manual_seed(args.seed)
    speed_up = fast_path(args)
    run = make_run(args)
    task = make_task(args, now=run.started)
    run.identify(dataset=task.fingerprint, coverage=task.coverage)  # a resume refuses other data
    reference_source = task.tokenizer.sibling(args.reference)

    settings = make_settings(args, task, speed_up)
    policy = Policy(task.tokenizer, settings)
    reference = policy.reference(reference_source) if args.kl_coef else None
    fit_to_memory(policy, [reference], args.parallel, args.shard_size, args.cpu_offload, samples=False)
    model = wrap(policy, [reference], args)
    trainable = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, betas=args.adam_betas, weight_decay=args.weight_decay, fused=True)

    # With --resume, this loads the newest checkpoint. Checkpoints hold all that is passed here.
    done = run.start(policy, optimizer, order=task.order)
    if run.evaluation_pending:  # before training, or if the run was stopped during an evaluation
        meter = Meter()
        with run.may_stop(after=done, evaluating=meter):
            evaluate(policy, reference, task, args, meter)
        run.log(done, meter)
    if due(done, args.export_every):  # the run may have stopped before it made this export
        run.export(done)

    for step in range(done + 1, args.steps + 1):
        meter = Meter()
        with run.may_abandon(step), run.trace(step), meter.time("step"):
            # 1. Groups that are already written
            groups = task.next_groups(args.prompts_per_step)
            # 2. A = (r - mean) / std, or 1 for fine-tuning
            experience = prepare(reference, groups, args, meter)
            meter.describe(experience.episodes)
            meter.describe_advantages(experience.episodes, experience.tokens["advantage"])
            # 3. One step, with no clip
            update(model, policy, optimizer, experience, args, meter, step)
        if due(step, args.eval_every) or step == args.steps:
            with run.may_stop(after=step, evaluating=meter):  # a stop still logs the step, and a resume evaluates it
                evaluate(policy, reference, task, args, meter)
        run.log(step, meter)  # to metrics.jsonl, TensorBoard and the terminal
        run.stop_if_diverged(step)  # after three steps in a row whose gradient was not finite
        if due(step, args.save_every) or step == args.steps or run.minutes_since_checkpoint() >= 15:
            run.save_checkpoint(step)  # to checkpoints/step-N, for a resume
        run.stop_if_asked(after=step)
        if due(step, args.export_every):
            run.export(step)  # to models/step-N, as a folder that transformers loads

    if args.steps or args.export_every or args.export_dtype or args.merge_lora:  # --steps 0 exports only if asked
        run.export(args.steps, final=True)  # to model/
    run.finish()


if __name__ == "__main__":
    launch(main, Args)
