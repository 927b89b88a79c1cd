"""REINFORCE Leave-One-Out (Ahmadian et al., 2024, https://arxiv.org/abs/2402.14740).

A whole completion is one action. Its baseline is the mean reward of the other completions for its prompt:

    R_i  = score_i - kl_coef * sum over tokens of (log p_old - log p_reference)
    A_i  = R_i - mean of the other R in the group
    loss = mean over completions of -min(rho_i * A_i, clip(rho_i) * A_i)

where rho_i is the completion's probability over the one it was sampled with. Nothing is divided by length.

Departures from the paper: it uses each rollout once, where rho is 1 and the loss is plain REINFORCE. That is
the default here; the clipped ratio acts only with `--epochs` or `--minibatches` above 1.

    torchrun rloo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic

Shapes: P prompts, G completions for each, B = P * G, N tokens chosen in the step, n in one micro-batch,
and `live` rows still sampling. Every rank holds the whole rollout, so advantages need no communication.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import Meter, OnlineFlags, Run, check_sharding, draw, launch, ranks, show_memory, timed
from common.episodes import Episode, Prompt, token_owners
from common.errors import require
from common.flags import AtMostOne, Betas, Fixed, GroupSize, NonNegative, Positive, Probability, Seed
from common.policy import Policy, Scorer, Settings
from common.task import Task, new_episodes


@dataclass(kw_only=True)
class Args(OnlineFlags):
    """Train a language model with RLOO."""

    # The paper
    group_size: GroupSize = 8  # completions for each prompt
    kl_coef: NonNegative[float] = 0.01  # weight of the KL to the reference; 0 builds no reference
    reference: Fixed[str | None] = None  # the KL's reference model; by default the starting policy

    # Later variants
    epochs: Positive[int] = 1  # how many times each rollout is used
    minibatches: Positive[int] = 1  # optimizer steps in each epoch
    clip_low: AtMostOne[float] = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: NonNegative[float] = 0.2  # the ratio is clipped above at 1 plus this
    truncation_penalty: NonNegative[float] = 0.0  # taken off the reward of a completion that did not finish
    normalize_rewards: bool = False  # bring a step's scores to mean 0 and std 1
    reward_clip: Positive[float | None] = None  # then clip the scores to plus or minus this
    normalize_advantages: bool = False  # bring a step's advantages to mean 0 and std 1

    # Sampling
    prompts_per_step: Positive[int] = 8  # over all ranks
    max_new_tokens: Positive[int | None] = None  # in one turn; by default 256, or the built-in task's
    temperature: Positive[float] = 1.0  # divides the logits, in sampling and in training
    top_k: NonNegative[int] = 0  # sample among this many likeliest tokens; 0 keeps all
    top_p: Probability = 1.0  # sample among the likeliest tokens that hold this much probability
    sample_rows: Positive[int] = 256  # the most completions that a rank samples at once
    eval_greedy: bool = False  # evaluate with the likeliest tokens instead of samples
    seed: Fixed[Seed] = 0  # decides the order of prompts and every sample

    # Training
    steps: NonNegative[int] = 30  # rollouts in the whole run; 0 only evaluates
    learning_rate: NonNegative[float] = 1e-5  # AdamW's peak learning rate
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    warmup_steps: NonNegative[int] = 0  # steps over which the learning rate rises to its peak
    adam_betas: Betas = (0.9, 0.999)  # AdamW's beta1 and beta2
    weight_decay: NonNegative[float] = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: NonNegative[float] = 1.0  # the gradient is clipped to this norm; 0 does not clip
    parallel: Literal["ddp", "fsdp"] = "ddp"  # copy the model to every rank, or shard it
    shard_size: Positive[int | None] = None  # FSDP shards over this many ranks and replicates across such groups
    cpu_offload: bool = False  # FSDP keeps weights and optimizer state on the CPU

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens is None:
            self.max_new_tokens = self.default_max_new_tokens()

    def check(self) -> None:
        super().check()
        check_sharding(self.parallel, self.shard_size, self.cpu_offload, self.load_in_4bit)
        require(self.kl_coef or not self.reference, "--reference has no effect with --kl-coef 0. Set a coefficient.")
        require(self.minibatches <= self.prompts_per_step * self.group_size, "--minibatches exceeds the completions.")
        require(self.has_reward, "--reward none leaves nothing to learn from.")
        require(self.group_size > 1, "--group-size must be at least 2: the group is the baseline.")


# --- The paper --------------------------------------------------------------------------------------------------------


def sample(policy: Policy, episodes: Sequence[Episode], args: Args) -> None:
    """Add one turn to each episode, token by token."""
    assert args.max_new_tokens
    # An episode leaves `live` when it finishes or reaches the limit, and one that is waiting takes its place.
    for live, logits, uniforms in policy.sampler.decode(episodes, args.max_new_tokens, args.sample_rows):
        logps = (logits / args.temperature).log_softmax(dim=1)  # [live, vocabulary]
        tokens = draw(logps, uniforms, args.top_k, args.top_p, policy.tokenizer.placeholder_ids)  # [live]
        token_logps = logps.gather(1, tokens[:, None])[:, 0]  # [live]
        drawn = torch.stack([tokens.double(), token_logps], dim=1).tolist()  # one copy from the device
        for episode, (token, logp) in zip(live, drawn, strict=True):
            episode.append(int(token), logp)
            episode.finished = policy.tokenizer.stops(episode)


def rollout(
    policy: Policy, task: Task, prompts: Sequence[Prompt], args: Args, meter: Meter, step: int, attempt: int = 0
) -> list[Episode]:
    """Sample and score a group for each prompt. The ranks share the work, and each gets all B episodes."""
    # `attempt` gives a second rollout in the same step its own random numbers.
    mine = task.begin(new_episodes(prompts, args.group_size, seed=(args.seed, step, attempt)))
    with meter.time("sample"), policy.sampler.current_weights():
        going = mine
        while going:  # once, unless tools or an environment ask for more turns
            sample(policy, going, args)
            going = task.respond(going)
    with meter.time("reward"):
        task.score(mine, step)
        return ranks.gather(mine)


def group_rewards(episodes: Sequence[Episode], args: Args) -> Tensor:
    """[P, G], with NaN where no reward function gave a score."""
    rewards = [episode.reward - args.truncation_penalty * (not episode.finished) for episode in episodes]
    return torch.tensor(rewards, dtype=torch.float64).view(-1, args.group_size)


def varies(rewards: Tensor) -> Tensor:
    """[P] whether a group's scores differ. Do not test std > 0: rounding gives [0.1, 0.1, 0.1] a std of 1e-17."""
    return rewards.nan_to_num(-math.inf).amax(dim=1) > rewards.nan_to_num(math.inf).amin(dim=1)


def leave_one_out(rewards: Tensor, normalize: bool = False) -> Tensor:
    """[P, G] each reward against the others for its prompt. Unscored completions are ignored and get 0."""
    others = rewards.nansum(dim=1, keepdim=True) - rewards  # [P, G]
    # A baseline that leaves the sample out is independent of it, so the gradient stays unbiased.
    advantages = rewards - others / (rewards.isfinite().sum(dim=1, keepdim=True) - 1)
    advantages = advantages.where(varies(rewards)[:, None] | rewards.isnan(), 0)
    return (standardize(advantages) if normalize else advantages).nan_to_num(0)


@dataclass
class Experience:
    """A rollout, ready to train on."""

    episodes: list[Episode]
    lengths: Tensor  # [B] how many tokens of each completion count in the loss
    useful: set[int]  # the completions that can have a gradient
    tokens: dict[str, Tensor]  # [N] each; the loss gets slices of them as keyword arguments


@timed
def prepare(policy: Policy, reference: Scorer | None, episodes: list[Episode], args: Args, meter: Meter) -> Experience:
    """From scored episodes to the inputs of the loss."""
    owner = token_owners(episodes)  # [N]
    tokens = {"owner": owner.to(ranks.device())}
    if args.epochs * args.minibatches > 1 or reference:
        tokens["old_logp"] = policy.log_probs(episodes)  # computed again: the sampler's differ by rounding

    scores = shape_scores(group_rewards(episodes, args), args)  # [P, G], by default the rewards as they are
    kl_rewards = torch.zeros_like(scores)
    if reference:  # k1, summed over the completion. It is part of the reward, so it has no gradient.
        kl = (tokens["old_logp"] - reference.log_probs(episodes)).double().cpu()  # [N]
        kl_rewards.view(-1).index_add_(0, owner, -args.kl_coef * kl)
        meter.set({"kl": kl.mean()})
    advantages = leave_one_out(scores + kl_rewards, args.normalize_advantages).flatten()  # [B]
    tokens["advantage"] = advantages[owner].float().to(ranks.device())

    lengths = torch.tensor([episode.length for episode in episodes]).double()  # [B]
    useful = {i for i in range(len(episodes)) if advantages[i] or not SKIP_ZERO_ADVANTAGE}
    report(scores, kl_rewards, advantages, meter)
    return Experience(episodes, lengths, useful, tokens)


def loss_weights(lengths: Tensor, args: Args) -> Tensor:
    """The weight of each completion of one optimizer step: the same, whatever its length."""
    return torch.full_like(lengths, 1 / len(lengths))


# A completion whose advantage is 0 gets no gradient from the loss below, so `prepare` leaves it out and saves its work.
# Set this to False if you add a term that needs no advantage, such as an entropy bonus.
SKIP_ZERO_ADVANTAGE = True


def rloo_loss(
    logp: Tensor, args: Args, advantage: Tensor, weight: Tensor, owner: Tensor, old_logp: Tensor | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """One micro-batch's share of the loss. Every tensor is [n]; `owner` numbers each token's completion."""
    # A rollout that is used once was sampled by this very policy: the ratio is 1, with the gradient of logp.
    log_ratio = logp - (logp.detach() if old_logp is None else old_logp)
    # A completion's ratio is the product of its tokens' ratios. From here on, tensors have one entry for each.
    _, completion, lengths = owner.unique_consecutive(return_inverse=True, return_counts=True)
    log_ratio = logp.new_zeros(len(lengths)).index_add(0, completion, log_ratio)
    last = lengths.cumsum(0) - 1
    advantage, weight = advantage[last], weight[last]
    ratio = log_ratio.clamp(max=20).exp()  # bounded, so that it cannot overflow

    plain = ratio * advantage
    bounded = ratio.clamp(1 - args.clip_low, 1 + args.clip_high) * advantage
    clipped = bounded < plain  # past the clip in the good direction, the gradient is 0
    loss = -torch.where(clipped, bounded, plain)
    return (weight * loss).sum(), {"ratio": ratio, "clip_fraction": clipped, "approx_kl": log_ratio.square() / 2}


# --- Later variants ---------------------------------------------------------------------------------------------------


def standardize(values: Tensor) -> Tensor:
    """Bring the values to mean 0 and std 1. NaN is ignored and stays NaN."""
    if not varies(values.view(1, -1)):
        return values * 0
    known = values[values.isfinite()]
    return (values - known.mean()) / (known.std() + 1e-8)


def shape_scores(scores: Tensor, args: Args) -> Tensor:
    if args.normalize_rewards:
        scores = standardize(scores)
    return scores.clamp(-args.reward_clip, args.reward_clip) if args.reward_clip else scores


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


def minibatches(args: Args, step: int) -> Iterator[list[int]]:
    """The completions of each optimizer step. Groups are shuffled whole, so they can still share their prompt."""
    rng = np.random.default_rng([args.seed, step])
    groups = np.arange(args.prompts_per_step * args.group_size).reshape(-1, args.group_size)
    for _ in range(args.epochs):
        shuffled = rng.permutation(groups).flatten()
        yield from (part.tolist() for part in np.array_split(shuffled, args.minibatches))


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
    owner = token_owners(experience.episodes)
    groups = len(experience.episodes) // args.group_size  # a fork may have added groups
    for minibatch in minibatches(replace(args, prompts_per_step=groups), step):
        # The weights count the whole minibatch, so its split over micro-batches and ranks cannot matter.
        weights = torch.zeros_like(experience.lengths)
        weights[minibatch] = loss_weights(experience.lengths[minibatch], args)
        tokens = experience.tokens | {"weight": weights[owner].float().to(ranks.device())}
        batches = policy.micro_batches(experience.episodes, [i for i in minibatch if i in experience.useful])
        for batch in batches:
            inputs = {name: flat[batch.index] for name, flat in tokens.items()}
            # DDP exchanges gradients only after the last micro-batch.
            with model.no_sync() if isinstance(model, DDP) and batch is not batches[-1] else nullcontext():
                logp, entropy = model(batch)
                loss, stats = rloo_loss(logp, args, **inputs)  # adding a term? See SKIP_ZERO_ADVANTAGE
                (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
            sampler_gap = (inputs.get("old_logp", logp) - batch.sampler_logps).abs()
            meter.average(stats | {"entropy": entropy, "sampler_gap": sampler_gap})
            meter.add("loss", loss / (args.epochs * args.minibatches))
        optimizer_step(policy, optimizer, args, meter, step)


# --- The run ----------------------------------------------------------------------------------------------------------


def report(scores: Tensor, kl_rewards: Tensor, advantages: Tensor, meter: Meter) -> None:
    metrics = {"score": scores, "kl_reward": kl_rewards, "total_reward": scores + kl_rewards, "advantage": advantages}
    for name, values in metrics.items():
        meter.spread(name, values)
    meter.set({"constant_groups": (~varies(scores)).double().mean(), "ratio": 1.0})  # `update` replaces the ratio
    meter.idle = not advantages.any()
    if SKIP_ZERO_ADVANTAGE and not advantages.all():
        meter.notes.append("Completions without an advantage are not trained on: see SKIP_ZERO_ADVANTAGE.")


def evaluate(policy: Policy, reference: Scorer | None, task: Task, args: Args, meter: Meter) -> None:
    """Completions for each held-out prompt, from the same random numbers every time."""
    if task.held_out:
        with meter.time("eval"):
            episodes = rollout(policy, task, task.held_out, args.for_evaluation(), Meter(), step=0)
            meter.describe(episodes, held_out=True)
            if reference:
                meter.describe_tokens("kl", policy.log_probs(episodes) - reference.log_probs(episodes))


def main(args: Args) -> None:
    args.check()
    torch.manual_seed(args.seed)
    run = Run.from_flags(__file__, args, steps=args.steps)
    task = Task.from_flags(args, max_new_tokens=args.max_new_tokens, steps=args.steps, seed=args.seed, now=run.started)
    run.identify(dataset=task.fingerprint)
    reference_source = task.tokenizer.sibling(args.reference)

    settings = Settings.from_flags(args, task, temperature=args.temperature, sharded=args.parallel == "fsdp")
    policy = Policy(task.tokenizer, settings)
    reference = policy.reference(reference_source) if args.kl_coef else None
    show_memory(policy, [reference], args.parallel, args.shard_size, args.cpu_offload)  # may shrink batches
    model = wrap(policy, [reference], args)
    trainable = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, betas=args.adam_betas, weight_decay=args.weight_decay, fused=True)

    done = run.start(policy, optimizer, order=task.order)
    if run.evaluation_due(done):  # before training, or if the run was stopped during an evaluation
        with run.step(done) as meter:
            evaluate(policy, reference, task, args, meter)
    for step in range(done + 1, args.steps + 1):
        with run.step(step) as meter:
            # 1. G completions for each prompt, scored
            episodes = rollout(policy, task, task.next_prompts(args.prompts_per_step), args, meter, step)
            meter.describe(episodes)
            # 2. A = R - the mean of the other R
            experience = prepare(policy, reference, episodes, args, meter)
            # 3. The REINFORCE step
            update(model, policy, optimizer, experience, args, meter, step)
            if run.evaluation_due(step):
                evaluate(policy, reference, task, args, meter)
    run.finish()


if __name__ == "__main__":
    launch(main, Args)
