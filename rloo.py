"""REINFORCE Leave-One-Out (Ahmadian et al., 2024, https://arxiv.org/abs/2402.14740).

A whole completion is one action. Its baseline is the mean reward of the other completions for its prompt:

    R_i  = score_i - kl_coef * sum over tokens of (log p_old - log p_reference)
    A_i  = R_i - mean of the other R in the group
    loss = mean over completions of -min(rho_i * A_i, clip(rho_i) * A_i)

where rho_i is the completion's current probability divided by that at sampling. Nothing is divided by length.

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
from datetime import datetime
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import Meter, Run, Tokenizer, check_merge, check_sharding, draw, fit_to_memory, launch, ranks, timed
from common.console import say
from common.episodes import Episode, Prompt, token_owners
from common.errors import require
from common.flags import (
    AtMostOne,
    Betas,
    Fixed,
    GroupSize,
    NonNegative,
    Positive,
    Probability,
    Seed,
    check_ranges,
    warn_if_set,
)
from common.policy import Policy, Scorer, Settings, SpeedUp
from common.task import Task, default_max_new_tokens, default_reward, new_episodes, scores_itself


@dataclass(kw_only=True)
class Args:
    """Train a language model with RLOO."""

    # A type such as Positive[int] gives a flag its range. A Fixed flag cannot change on a resume.

    # What most runs set
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hugging Face Hub id or a local folder
    dataset: tuple[str, ...] = ("arithmetic",)  # arithmetic, sentiment, files, or hub ids as ID[:CONFIG[:SPLIT]]
    reward: tuple[str, ...] = ()  # a built-in such as answer, file.py:function or model:ID[:LABEL]; see docs/data.md
    output_dir: str | None = None  # by default a new folder in runs/; one that holds a run needs --resume
    steps: NonNegative[int] = 30  # in total, with those before a resume; 0 only evaluates
    learning_rate: NonNegative[float] = 1e-5  # AdamW's peak learning rate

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
    reward_clip: Positive[float | None] = None  # clip the scores to plus or minus this
    normalize_advantages: bool = False  # bring a step's advantages to mean 0 and std 1

    # Sampling
    prompts_per_step: Positive[int] = 8  # each gives one group of completions; counted over all ranks
    max_new_tokens: Positive[int | None] = None  # in one turn; by default 256, or the built-in task's
    stop: tuple[str, ...] = ()  # strings that end a completion, as the stop tokens do
    temperature: Positive[float] = 1.0  # divides the logits, in sampling and in training
    top_k: NonNegative[int] = 0  # sample among this many likeliest tokens; 0 keeps all
    top_p: Probability = 1.0  # sample among the likeliest tokens that hold this much probability
    sample_rows: Positive[int] = 256  # the most completions that a rank samples at once
    seed: Fixed[Seed] = 0  # decides the order of the prompts, and every random number

    # Prompts
    prompt: str | None = None  # a template over columns, such as "Solve: {question}"
    system_prompt: str | None = None  # a system message for every prompt
    max_prompt_tokens: Positive[int] = 1024  # longer training prompts are dropped
    chat_template: bool = True  # render prompts with the tokenizer's chat template, if it has one
    chat_template_kwargs: str = ""  # JSON variables for the template; a column of that name overrides them
    processor_options: str = ""  # JSON options for an image-text model's processor

    # Rewards and tools
    answer_column: str | None = None  # the column of the gold answer, or a dotted path such as meta.gold
    reward_weights: tuple[float, ...] = ()  # one weight for each reward; by default all are 1
    conversational: bool = False  # pass message lists to reward functions, even if a row's prompt is text
    tools: tuple[str, ...] = ()  # file.py:function for each tool that the policy may call
    env: str | None = None  # file.py:Class whose methods are tools, or file.py:function that replies to each turn
    max_turns: Positive[int] = 4  # maximum number of assistant turns, with --tools or --env

    # Evaluation
    eval_dataset: tuple[str, ...] = ()  # held-out data; a built-in task has its own
    holdout: Fixed[NonNegative[int]] = 0  # move this many distinct prompts from training to evaluation
    eval_every: NonNegative[int] = 20  # steps between evaluations; 0 evaluates only at the start and at the end
    eval_prompts: Positive[int | None] = None  # evaluate on a fixed sample of this many rows from each set
    eval_samples: GroupSize = 1  # completions for each held-out prompt
    eval_greedy: bool = False  # evaluate with the likeliest tokens instead of samples
    eval_temperature: NonNegative[float | None] = None  # by default --temperature; 0 is greedy decoding
    eval_max_new_tokens: Positive[int | None] = None  # by default --max-new-tokens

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
    save_rollouts: bool = False  # save all completions to rollouts.jsonl and eval_rollouts.jsonl
    track: bool = False  # also log the metrics to Weights & Biases
    profile: bool = False  # write a torch profiler trace of the second step, to trace-rankN.json
    config: str | None = None  # take defaults from a run's config.json, or a TOML or JSON file of flags

    def __post_init__(self) -> None:
        """Fill in the defaults that depend on the data."""
        if self.steps == 0 and self.eval_dataset and self.dataset == Args.dataset:
            self.dataset = self.eval_dataset
        self.reward = self.reward or default_reward(self.dataset, self.env)
        if self.max_new_tokens is None:
            self.max_new_tokens = default_max_new_tokens(self.dataset)

    @property
    def has_reward(self) -> bool:
        return self.reward != ("none",) or scores_itself(self.env)

    @property
    def most_turns(self) -> int:
        return self.max_turns if self.env or self.tools else 1

    def for_evaluation(self) -> Self:
        """A copy in which the --eval-... flags replace the sampling flags."""
        return replace(
            self,
            group_size=self.eval_samples,
            max_new_tokens=self.eval_max_new_tokens or self.max_new_tokens,
            temperature=self.eval_temperature or self.temperature,
            top_k=1 if self.eval_greedy or self.eval_temperature == 0 else self.top_k,
        )

    def check(self) -> None:
        """Refuse flags that cannot work together, and warn of those that would have no effect."""
        check_ranges(self)
        check_sharding(self.parallel, self.shard_size, self.cpu_offload, self.load_in_4bit)
        if self.merge_lora:
            check_merge(self.model, self.trust_remote_code, self.lora_rank)
        require(not (self.eval_greedy and self.eval_temperature), "--eval-temperature needs --no-eval-greedy.")
        if (self.eval_greedy or self.eval_temperature == 0) and self.most_turns == 1:
            require(self.eval_samples == 1, "--eval-samples would all be the same in a greedy evaluation.")
        require(self.kl_coef or not self.reference, "--reference has no effect with --kl-coef 0. Set a coefficient.")
        completions = self.prompts_per_step * self.group_size
        require(completions <= 2**20, "--prompts-per-step times --group-size must be at most 1,048,576.")
        require(self.minibatches <= completions, "--minibatches exceeds the completions.")
        require(self.has_reward, "--reward none leaves nothing to learn from.")
        require(self.group_size > 1, "--group-size must be at least 2: the group is the baseline.")
        if self.epochs * self.minibatches == 1:
            warn_if_set(self, ["clip_low", "clip_high"], "a clip acts only with --epochs or --minibatches above 1")
        if not self.lora_rank:
            warn_if_set(self, ["lora_alpha"], "there is no --lora-rank")
        if not (self.env or self.tools):
            warn_if_set(self, ["max_turns"], "there is no --env and no --tools")


# --- The paper --------------------------------------------------------------------------------------------------------


def sample(policy: Policy, episodes: Sequence[Episode], args: Args) -> None:
    """Add one turn to each episode, token by token."""
    assert args.max_new_tokens
    # An episode leaves `live` when it finishes or reaches the limit, and one that is waiting takes its place.
    for live, logits, uniforms in policy.sampler.decode(episodes, args.max_new_tokens, args.sample_rows):
        logps = (logits / args.temperature).log_softmax(dim=1)  # [live, vocabulary]
        tokens = draw(logps, uniforms, args.top_k, args.top_p, policy.tokenizer.placeholder_ids)  # [live]
        token_logps = logps.gather(1, tokens[:, None])[:, 0]  # [live]
        entropies = -(logps.exp() * logps).nansum(dim=1)  # [live], for the metrics; an impossible token gives NaN
        drawn = torch.stack([tokens.double(), token_logps, entropies]).tolist()  # one copy from the device
        for episode, token, logp, entropy in zip(live, *drawn, strict=True):
            episode.append(int(token), logp, entropy)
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

    scores = group_rewards(episodes, args)  # [P, G]
    if args.normalize_rewards or args.reward_clip:
        scores = shape_scores(scores, args)
    kl_rewards = torch.zeros_like(scores)
    if reference:  # k1, summed over the completion. It is part of the reward, so it has no gradient.
        kl = (tokens["old_logp"] - reference.log_probs(episodes)).double().cpu()  # [N]
        kl_rewards.view(-1).index_add_(0, owner, -args.kl_coef * kl)
        meter.set({"kl": kl.mean()})
    advantages = leave_one_out(scores + kl_rewards, args.normalize_advantages).flatten()  # [B]
    tokens["advantage"] = advantages[owner].float().to(ranks.device())

    lengths = torch.tensor([episode.length for episode in episodes]).double()  # [B]
    useful = {i for i in range(len(episodes)) if advantages[i] or not SKIP_ZERO_ADVANTAGE}
    report(scores, kl_rewards, advantages, meter)  # only metrics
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
    groups = len(experience.episodes) // args.group_size  # an edited `main` may have added groups
    for minibatch in minibatches(replace(args, prompts_per_step=groups), step):
        # The weights count the whole minibatch, so its split over micro-batches and ranks cannot matter.
        weights = torch.zeros_like(experience.lengths)
        weights[minibatch] = loss_weights(experience.lengths[minibatch], args)
        tokens = experience.tokens | {"weight": weights[owner].float().to(ranks.device())}
        batches = policy.micro_batches(experience.episodes, [i for i in minibatch if i in experience.useful])
        for batch in batches:
            ranks.stop_if_interrupted()  # only before the step's first optimizer step
            inputs = {name: flat[batch.index] for name, flat in tokens.items()}
            # DDP exchanges gradients only after the last micro-batch.
            with model.no_sync() if isinstance(model, DDP) and batch is not batches[-1] else nullcontext():
                logp, entropy = model(batch)
                loss, stats = rloo_loss(logp, args, **inputs)  # adding a term? See SKIP_ZERO_ADVANTAGE
                (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
            sampler_gap = (inputs.get("old_logp", logp) - batch.sampler_logps).abs()
            meter.average(stats | {"sampler_gap": sampler_gap})
            meter.add("loss", loss / (args.epochs * args.minibatches))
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
        save_rollouts=args.save_rollouts,
        track=args.track,
        profile=args.profile,
    )


def make_task(args: Args, now: datetime) -> Task:
    """Read and tokenize the data, and load the rewards. `now` is the time that a chat template may write."""
    assert args.max_new_tokens
    tokenizer = Tokenizer(
        args.model,
        trust_remote_code=args.trust_remote_code,
        chat_template=args.chat_template,
        chat_template_kwargs=args.chat_template_kwargs,
        processor_options=args.processor_options,
        stop=args.stop,
        now=now,
    )
    task = Task(
        tokenizer,
        dataset=args.dataset,
        prompt=args.prompt,
        system_prompt=args.system_prompt,
        answer_column=args.answer_column,
        max_prompt_tokens=args.max_prompt_tokens,
        max_new_tokens=args.max_new_tokens,
        reward=args.reward,
        reward_weights=args.reward_weights,
        conversational=args.conversational,
        precision=args.precision,
        tools=args.tools,
        env=args.env,
        max_turns=args.max_turns,
        eval_dataset=args.eval_dataset,
        eval_prompts=args.eval_prompts,
        eval_max_new_tokens=args.eval_max_new_tokens,
        holdout=args.holdout,
        steps=args.steps,
        seed=args.seed,
    )
    if args.eval_samples > 1 or args.eval_temperature is not None or args.eval_max_new_tokens:
        require(task.held_out, "There is nothing to evaluate on. Pass --eval-dataset or --holdout.")
    return task


def make_settings(args: Args, task: Task, speed_up: SpeedUp | None) -> Settings:
    """How the policy and any frozen models are loaded and run."""
    return Settings(
        lora_rank=args.lora_rank,
        lora_alpha=args.lora_alpha,
        lora_targets=args.lora_targets,
        load_in_4bit=args.load_in_4bit,
        precision=args.precision,
        temperature=args.temperature,
        micro_batch_tokens=args.micro_batch_tokens,
        activation_checkpointing=args.activation_checkpointing,
        compile=args.compile,
        fast_path=speed_up,
        sharded=args.parallel == "fsdp",
        trains=args.steps > 0,
        **task.sizes,  # the longest episode, and whatever else decides the memory
    )


# --- The run ----------------------------------------------------------------------------------------------------------


def report(scores: Tensor, kl_rewards: Tensor, advantages: Tensor, meter: Meter) -> None:
    metrics = {"score": scores, "kl_reward": kl_rewards, "total_reward": scores + kl_rewards, "advantage": advantages}
    for name, values in metrics.items():
        meter.spread(name, values)
    meter.set({"constant_groups": (~varies(scores)).double().mean(), "ratio": 1.0})  # `update` replaces the ratio
    meter.idle = not advantages.any()


def evaluate(policy: Policy, reference: Scorer | None, task: Task, args: Args, meter: Meter) -> None:
    """Completions for each held-out prompt, from the same random numbers every time."""
    if task.held_out:
        with meter.time("eval"):
            episodes = rollout(policy, task, task.held_out, args.for_evaluation(), Meter(), step=0)
            meter.describe(episodes, held_out=True)
            if reference:
                meter.describe_tokens("kl", policy.log_probs(episodes) - reference.log_probs(episodes))


def due(step: int, every: int) -> bool:
    return step > 0 and every > 0 and step % every == 0


def main(args: Args) -> None:
    """On Ctrl-C, SIGTERM or a closed terminal, the run saves a checkpoint of its last finished step and exits.

    A step is abandoned between two micro-batches, unless it has already changed the weights. Then it is finished first.
    Sampling, scoring and evaluation are inside `may_stop`, so they stop at once.
    An error in a reward or an environment also saves a checkpoint, and then its traceback is shown.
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
    fit_to_memory(policy, [reference], args.parallel, args.shard_size, args.cpu_offload)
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
            # 1. G completions for each prompt, scored
            with run.may_stop(after=step - 1):  # a resume repeats this step, with the same prompts
                episodes = rollout(policy, task, task.next_prompts(args.prompts_per_step), args, meter, step)
            meter.describe(episodes)
            # 2. A = R - the mean of the other R
            experience = prepare(policy, reference, episodes, args, meter)
            meter.describe_advantages(experience.episodes, experience.tokens["advantage"])
            # 3. The REINFORCE step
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
