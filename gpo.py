"""Grouped Policy Optimization: GRPO offline, on completions that are already written and scored
(Vikhr models, https://github.com/VikhrModels/effective_llm_alignment).

    A_i  = (r_i - mean(r)) / std(r)                                   within a group of any size
    loss = mean over groups, completions and tokens of  -p * A_i + kl_coef * k3

where p is the token's probability. This is GRPO with the old probability fixed at 1 and no clip.

Its weakness: a token's gradient is scaled by p. That bounds the loss, so bad tokens are left alone once they
are unlikely, but the unlikely tokens of a good completion barely learn. `--loss-type log_probability` uses
log p instead, which reaches those tokens but has no lower bound. The data does not come from the policy, so
k3 is a penalty for drifting on these tokens and no estimate of the KL.

Departures from the published trainer: a step averages several groups, groups are shuffled for each epoch,
and no end token follows a prompt or a completion that was cut.

    torchrun gpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic

Shapes: G completions in a group, B in the step, N tokens in the step, n in one micro-batch.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.data.groups import Group, OfflineTask
from common.data.prompts import PromptFormat
from common.episodes import Episode, token_owners
from common.models.loader import Source
from common.policy import Policy, Scorer, Settings
from common.run.cli import launch, with_flags
from common.run.lifecycle import Run
from common.run.metrics import Meter


@dataclass
class Args:
    """Train a language model with GPO, on scored groups, preference pairs, flat scored rows or saved rollouts."""

    loss_type: Literal["probability", "log_probability"] = "probability"  # what the advantage multiplies
    kl_coef: float = 0.0  # weight of the KL to the reference; 0 builds no reference

    steps: int = 30  # batches in the whole run; 0 only evaluates
    prompts_per_step: int = 8  # groups, over all ranks
    learning_rate: float = 1e-5  # AdamW's peak rate
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    warmup_steps: int = 0  # steps over which the rate rises to its peak
    weight_decay: float = 0.0  # AdamW's decoupled decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm; 0 does not clip

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder
    reference: str | None = None  # the KL's reference model; by default the starting policy
    lora_rank: int = 0  # train a LoRA adapter of this rank; 0 trains all weights
    lora_alpha: float | None = None  # the adapter is scaled by alpha over rank; by default by 2
    load_in_4bit: bool = False  # hold the model under the adapter in 4 bits (QLoRA)
    chat_template: bool = True  # render prompts with the tokenizer's chat template, if it has one
    processor_options: str = ""  # JSON options for an image-text model's processor
    trust_remote_code: bool = False  # run Python code that comes with a model

    dataset: tuple[str, ...] = ("arithmetic",)  # arithmetic, files, or hub ids as ID[:CONFIG[:SPLIT]]
    eval_dataset: tuple[str, ...] = ()  # held-out data; a built-in task brings its own
    prompt: str | None = None  # a template over columns, such as "Solve: {question}"
    system_prompt: str | None = None  # a system message for every prompt
    max_prompt_tokens: int = 1024  # longer prompts are dropped
    max_new_tokens: int = 1024  # longer completions are cut, and get no end token

    micro_batch_tokens: int | None = None  # in one pass; by default the longest prompt plus 4096, or 768 on a CPU
    parallel: Literal["ddp", "fsdp"] = "ddp"  # copy the model to every rank, or shard it
    shard_size: int | None = None  # FSDP shards over this many ranks and replicates across such groups
    cpu_offload: bool = False  # FSDP keeps weights and optimizer state on the CPU
    activation_checkpointing: bool = False  # compute each layer again in the backward pass
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the computation; auto is bfloat16 on a GPU
    fast_path: bool = True  # use packed rows and shared prompts where the model allows
    compile: bool = False  # compile the layers

    seed: int = 0  # decides the order of the groups
    output_dir: str | None = None  # by default a new folder under runs/
    resume: bool = False  # go on from the newest whole checkpoint in the folder, if there is one
    save_every: int = 50  # steps between checkpoints; the last step always has one
    keep_checkpoints: int = 2  # older ones are deleted
    eval_every: int = 20  # steps between evaluations, beside the first and the last
    eval_prompts: int | None = None  # evaluate on no more than this many
    track: bool = False  # mirror the metrics to Weights & Biases
    profile: bool = False  # write a torch profiler trace of one step


def group_advantages(rewards: Tensor) -> Tensor:
    """[G] how far each reward is above its group's mean, in population deviations."""
    if rewards.max() == rewards.min():  # exactly 0, which rounding would spoil
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)


def rewards_of(group: Group) -> Tensor:
    return torch.tensor([episode.reward for episode in group], dtype=torch.float64)


@dataclass
class Experience:
    """Groups, ready to train on."""

    episodes: list[Episode]
    useful: list[int]  # the completions that can have a gradient
    tokens: dict[str, Tensor]  # [N] each; the loss gets slices of them as keyword arguments


def prepare(reference: Scorer | None, groups: Sequence[Group], meter: Meter) -> Experience:
    """From scored groups to the inputs of the loss."""
    episodes = [episode for group in groups for episode in group]
    by_group = [group_advantages(rewards_of(group)) for group in groups]
    advantages = torch.cat(by_group)  # [B]
    # The weights count the whole step, so how it is split over passes and ranks cannot matter.
    weights = [1 / (len(groups) * len(group) * episode.length) for group in groups for episode in group]
    owner = token_owners(episodes)
    tokens = {"advantage": advantages[owner].float(), "weight": torch.tensor(weights)[owner]}
    tokens = {name: flat.to(ranks.device()) for name, flat in tokens.items()}
    if reference:
        tokens["ref_logp"] = reference.log_probs(episodes)
    meter.spread("advantage", advantages)
    meter.set({"constant_groups": sum(not group.any() for group in by_group) / len(groups)})
    # With no other term in the loss, a completion without an advantage can be skipped and nothing changes.
    return Experience(episodes, [i for i in range(len(episodes)) if advantages[i] or reference], tokens)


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
                fully_shard(module, reshard_after_forward=True, **options)
        return policy
    for model in models:
        model.to(ranks.device())
    if ranks.world_size() == 1:
        return policy
    for weight in policy.parameters():  # DDP makes these views of its buckets, so no pass allocates its own
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    # Looking for unused parameters also fixes the order of DDP's sums, which an exact resume needs.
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
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step, args) * group.get("lr_factor", 1)  # only PPO's value head has one
    if norm.isfinite():  # one overflow would otherwise ruin the weights for good
        optimizer.step()
    optimizer.zero_grad(set_to_none=args.parallel == "fsdp" or ranks.world_size() == 1)  # DDP's views must stay
    meter.average({"grad_norm": norm, "skipped_updates": ~norm.isfinite()})
    meter.set({"learning_rate": learning_rate(step, args)})


def update(
    model: nn.Module,
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    experience: Experience,
    args: Args,
    meter: Meter,
    step: int,
) -> None:
    batches = policy.micro_batches(experience.episodes, experience.useful)
    for batch in batches:
        inputs = {name: flat[batch.index] for name, flat in experience.tokens.items()}
        # DDP exchanges gradients only after the last pass.
        with model.no_sync() if isinstance(model, DDP) and batch is not batches[-1] else nullcontext():
            logp, entropy = model(batch)
            loss, stats = gpo_loss(logp, args, **inputs)
            (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
        meter.average(stats | {"entropy": entropy})
        meter.add("loss", loss)
    optimizer_step(policy, optimizer, args, meter, step)


def ranking_accuracy(likelihoods: Sequence[Tensor], rewards: Sequence[Tensor]) -> Tensor:
    """Of all pairs in a group whose rewards differ, the share in which the better is likelier. Ties count half."""
    margins = [(ours[:, None] - ours)[true[:, None] > true] for ours, true in zip(likelihoods, rewards, strict=True)]
    return (torch.cat(margins).sign().mean() + 1) / 2


def evaluate(policy: Policy, reference: Scorer | None, task: OfflineTask, args: Args, meter: Meter) -> None:
    """Rank each held-out group by mean token log-probability. The reward is that of the completion put first."""
    if groups := task.held_out:
        with meter.time("eval"):
            experience = prepare(reference, groups, Meter())
            logp = policy.log_probs(experience.episodes)  # [N]
            means = [tokens.mean() for tokens in logp.cpu().split([episode.length for episode in experience.episodes])]
            likelihoods = torch.stack(means).split([len(group) for group in groups])  # [G] for each group
            accuracy = ranking_accuracy(likelihoods, [rewards_of(group) for group in groups])
            meter.set({"eval/loss": gpo_loss(logp, args, **experience.tokens)[0], "eval/ranking_accuracy": accuracy})
            meter.describe(
                [group[ours.argmax()] for group, ours in zip(groups, likelihoods, strict=True)], held_out=True
            )


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    flags = asdict(args)  # with_flags(flags, Thing) gives Thing the flags that its keyword arguments name
    run = with_flags(flags, Run, "gpo", flags)
    tokenizer = with_flags(flags, Tokenizer, Source(args.model, args.trust_remote_code), now=run.started)
    reference_source = tokenizer.sibling(args.reference)
    task = with_flags(flags, OfflineTask, with_flags(flags, PromptFormat, tokenizer))
    run.identify(dataset=task.fingerprint)

    policy = Policy(tokenizer, with_flags(flags, Settings, longest=task.longest, longest_prompt=task.longest_prompt))
    reference = policy.reference(reference_source) if args.kl_coef else None
    model = wrap(policy, [reference], args)
    trainable = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, weight_decay=args.weight_decay, fused=True)

    done = run.start(policy, optimizer, order=task.order)
    if done == 0:
        with run.step(0) as meter:
            evaluate(policy, reference, task, args, meter)
    for step in range(done + 1, args.steps + 1):
        with run.step(step) as meter:
            with meter.time("step"):
                with meter.time("prepare"):
                    experience = prepare(reference, task.next_groups(args.prompts_per_step), meter)
                meter.describe(experience.episodes)
                with meter.time("update"):
                    update(model, policy, optimizer, experience, args, meter, step)
            if run.evaluation_due(step):
                evaluate(policy, reference, task, args, meter)
    run.finish()


if __name__ == "__main__":
    launch(main, Args)
