"""Proximal Policy Optimization (Schulman et al., 2017, https://arxiv.org/abs/1707.06347), as Ziegler et al.
(2019, https://arxiv.org/abs/1909.08593) apply it to language models.

Each token is an action, and a learned value V is the baseline:

    r_t  = score_t - kl_coef * (log p_old - log p_reference)
    A_t  = sum over k of (gamma * lambda)^k * (r + gamma * V_next - V) at t + k, whitened over the step
    loss = mean over tokens of -min(rho * A, clip(rho) * A) + value_coef * (V - return)^2 / 2

where rho is a token's probability over the one it was sampled with, and the value's error is clipped too.

Departures from the papers: the value head shares the policy's trunk, there is no entropy bonus, and the KL
coefficient is fixed unless `--kl-target` is set.

    torchrun ppo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic

Shapes: P prompts, G completions for each, B = P * G, N tokens chosen in the step, n in one micro-batch,
and `live` rows still sampling. Every rank holds the whole rollout, so advantages need no communication.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import Batch, Meter, OnlineFlags, Run, Tokenizer, check_sharding, draw, fit_to_memory, launch, ranks, timed
from common.episodes import Episode, Prompt, token_owners
from common.errors import require
from common.flags import AtMostOne, Betas, Fixed, GroupSize, NonNegative, Positive, Probability, Seed
from common.policy import Policy, Scorer, Settings
from common.task import Task, new_episodes


@dataclass(kw_only=True)
class Args(OnlineFlags):
    """Train a language model with PPO."""

    # OnlineFlags brings more flags: --model from common/chat/tokenizer.py, --dataset from common/data/prompts.py,
    # --reward from common/task.py, and --output-dir from common/run/flags.py. --help lists them all.

    # The paper
    clip_low: AtMostOne[float] = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: NonNegative[float] = 0.2  # the ratio is clipped above at 1 plus this
    epochs: Positive[int] = 2  # how many times each rollout is used
    minibatches: Positive[int] = 1  # optimizer steps in each epoch
    gamma: AtMostOne[float] = 1.0  # the discount from one token to the next
    gae_lambda: AtMostOne[float] = 0.95  # 1 trusts the rewards alone, 0 the next value alone
    value_coef: NonNegative[float] = 0.1  # weight of the value loss
    value_clip: NonNegative[float] = 0.2  # a value that moves further than this from the rollout's gets no gradient
    value_lr_factor: NonNegative[float] = 10.0  # the new value head learns this many times faster than the rest
    kl_coef: NonNegative[float] = 0.01  # weight of the KL to the reference; 0 builds no reference
    reference: Fixed[str | None] = None  # the KL's reference model; by default the starting policy

    # Later variants
    group_size: GroupSize = 8  # completions for each prompt
    kl_target: Positive[float | None] = None  # adapt the KL's weight until a completion's summed KL is this
    kl_horizon: Positive[int] = 10_000  # completions over which the weight adapts
    truncation_penalty: NonNegative[float] = 0.0  # taken off the reward of a completion that did not finish
    reward_clip: Positive[float | None] = None  # clip the scores to plus or minus this
    scale_rewards: Literal["none", "running", "first_batch"] = "none"  # whose std then divides them
    train_layers: Fixed[NonNegative[int]] = 0  # train only this many top layers; 0 trains all weights
    value_layers: Fixed[NonNegative[int]] = 0  # the value head gets its own copy of this many top layers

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
        require(self.kl_coef or not self.kl_target, "--kl-target needs a --kl-coef above 0 to start from.")
        require(not (self.train_layers and self.lora_rank), "--train-layers does not work with --lora-rank.")
        if self.epochs * self.minibatches == 1:
            clips = ["clip_low", "clip_high", "value_clip"]
            self.warn_if_set(clips, "a clip acts only with --epochs or --minibatches above 1")
        if not self.kl_target:
            self.warn_if_set(["kl_horizon"], "there is no --kl-target")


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
        drawn = torch.stack([tokens.double(), token_logps, entropies], dim=1).tolist()  # one copy from the device
        for episode, (token, logp, entropy) in zip(live, drawn, strict=True):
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


class ActorCritic(Policy):
    """The policy with a value head. An export holds the language model alone, and checkpoints hold the rest."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, args: Args) -> None:
        super().__init__(tokenizer, settings)
        self.value_top, self.reference_top = nn.ModuleList(), nn.ModuleList()
        if args.train_layers or args.value_layers:
            self.value_top, self.reference_top = split_top_layers(self, args)
        width = self.model.get_output_embeddings().weight.shape[1]
        output = nn.Linear(2 * width, 1)
        for weight in output.parameters():
            nn.init.zeros_(weight)  # random values would be noise in the first advantages
        self.value_head = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), output)

    def forward(self, batch: Batch, hydra: bool = False) -> tuple[Tensor, ...]:
        """Log-probabilities, entropies and values, each [n]. A token's value is that of the state before it."""
        if not (hydra or self.value_top):
            logp, entropy, hidden = self.predict(batch)
            return logp, entropy, self.values(hidden)
        return forward_with_copied_layers(self, batch, hydra)

    def values(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            return self.value_head(hidden)[:, 0].float()


def gae(rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, lam: float) -> Tensor:
    """[N] generalised advantage estimates (GAE, Schulman et al., 2016), over the policy's own tokens."""
    # Pad to [B, T] with zeros. That is exact: after its end, a completion has no reward and no value.
    r, v = (nn.utils.rnn.pad_sequence(list(flat.split(lengths)), batch_first=True) for flat in (rewards, values))
    advantages = r + gamma * nn.functional.pad(v[:, 1:], (0, 1)) - v  # each token's temporal-difference error
    for t in reversed(range(advantages.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages[torch.arange(advantages.shape[1]) < torch.tensor(lengths)[:, None]]


def whiten(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.var() + 1e-8).sqrt() if len(values) > 1 else values * 0


@dataclass
class Experience:
    """A rollout, ready to train on."""

    episodes: list[Episode]
    lengths: Tensor  # [B] how many tokens of each completion count in the loss
    useful: set[int]  # the completions that can have a gradient
    tokens: dict[str, Tensor]  # [N] each; the loss gets slices of them as keyword arguments


@timed
def prepare(
    policy: Policy,
    reference: Scorer | None,
    episodes: list[Episode],
    scale: "ScoreScale",
    controller: "KLController",
    args: Args,
    meter: Meter,
) -> Experience:
    """From scored episodes to the inputs of the loss."""
    old_logp, _, old_value = policy.read(episodes)  # [N] each, computed again: the sampler's differ by rounding
    values = old_value.double().cpu()

    # 1. A reward [N] for every token: the completion's score on its last token, and a KL penalty on each.
    rewards = torch.tensor([x for episode in episodes for x in episode.token_rewards], dtype=torch.float64)
    if args.truncation_penalty or args.reward_clip or args.scale_rewards != "none":
        rewards = token_scores(episodes, scale, args)
    if reference:
        kl = (old_logp - reference.log_probs(episodes)).double().cpu()  # [N]
        kl_coef = args.kl_coef * controller.factor  # the factor is 1 without --kl-target
        rewards -= kl_coef * kl
        meter.set({"kl": kl.mean(), "kl_coef": kl_coef})
        if args.kl_target:
            controller.update(kl.sum().item() / len(episodes), len(episodes), args.kl_target, args.kl_horizon)

    # 2. Advantages, and the returns that the value head is to learn.
    advantages = gae(rewards, values, [episode.length for episode in episodes], args.gamma, args.gae_lambda)
    returns = advantages + values

    # 3. Whitening. An unscored completion has no known return, so it is left out here and in the loss.
    scores = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)  # [B]
    scored = scores.isfinite()[token_owners(episodes)]  # [N]
    advantages[scored] = whiten(advantages[scored])

    report(scores.view(-1, args.group_size), advantages[scored], values[scored], returns[scored], meter)  # only metrics
    tokens = {"old_logp": old_logp, "old_value": old_value}
    tokens |= {"advantage": advantages.to(old_logp), "returns": returns.to(old_logp)}
    lengths = torch.tensor([episode.length for episode in episodes]).double() * scores.isfinite()
    return Experience(episodes, lengths, set(lengths.nonzero()[:, 0].tolist()), tokens)


def loss_weights(lengths: Tensor, args: Args) -> Tensor:
    """The weight of each token of each completion of one optimizer step: every token counts the same."""
    return (lengths > 0) / lengths.sum().clamp(min=1)


def ppo_loss(
    logp: Tensor,
    value: Tensor,
    args: Args,
    advantage: Tensor,
    returns: Tensor,
    weight: Tensor,
    old_logp: Tensor,
    old_value: Tensor,
) -> tuple[Tensor, dict[str, Tensor]]:
    """One micro-batch's share of the loss. Every tensor is [n]."""
    ratio = (logp - old_logp).clamp(max=20).exp()  # bounded, so that it cannot overflow
    plain = ratio * advantage
    bounded = ratio.clamp(1 - args.clip_low, 1 + args.clip_high) * advantage
    clipped = bounded < plain  # past the clip in the good direction, the gradient is 0
    policy_loss = -torch.where(clipped, bounded, plain)

    error = (value - returns).square()
    bounded_error = (value.clamp(old_value - args.value_clip, old_value + args.value_clip) - returns).square()
    value_clipped = bounded_error > error  # the same idea for the value
    value_loss = torch.where(value_clipped, bounded_error, error) / 2

    stats = {"ratio": ratio, "clip_fraction": clipped, "policy_loss": policy_loss}
    stats |= {"value_error": error, "value_clip_fraction": value_clipped, "value_loss": value_loss}
    return (weight * (policy_loss + args.value_coef * value_loss)).sum(), stats


# --- Later variants ---------------------------------------------------------------------------------------------------


@dataclass
class ScoreScale:
    """The mean and variance of all scores so far, and the std of the first batch whose scores differed."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distance from the mean
    first_batch: float = 0.0

    def update(self, scores: Tensor) -> None:
        for score in scores.tolist():  # Welford's method
            self.count += 1
            distance = score - self.mean
            self.mean += distance / self.count
            self.squares += distance * (score - self.mean)
        if not self.first_batch and len(scores) and scores.max() > scores.min():
            self.first_batch = scores.std().item()

    def divisor(self, kind: str) -> float:
        """While all scores are equal their std is 0, so they are left as they are."""
        running = math.sqrt(self.squares / max(self.count - 1, 1))
        return {"none": 1.0, "running": running, "first_batch": self.first_batch}[kind] or 1.0


def token_scores(episodes: Sequence[Episode], scale: ScoreScale, args: Args) -> Tensor:
    """[N] the reward functions' scores, clipped and scaled. A single score sits on the last token."""
    scores = [torch.tensor(episode.token_rewards, dtype=torch.float64) for episode in episodes]
    for score, episode in zip(scores, episodes, strict=True):
        score[-1] -= args.truncation_penalty * (not episode.finished)
        if args.reward_clip:
            score.clamp_(-args.reward_clip, args.reward_clip)
    totals = [score.sum() for score, e in zip(scores, episodes, strict=True) if not math.isnan(e.reward)]
    scale.update(torch.tensor(totals, dtype=torch.float64))
    return torch.cat(scores) / scale.divisor(args.scale_rewards)


@dataclass
class KLController:
    """Raises the KL's weight while the KL is above its target, and lowers it while below."""

    factor: float = 1.0  # on --kl-coef

    def update(self, kl: float, completions: int, target: float, horizon: int) -> None:
        error = min(max(kl / target - 1, -0.2), 0.2)
        self.factor *= 1 + error * min(completions / horizon, 1)


def split_top_layers(policy: Policy, args: Args) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Copy top layers for the value head and the reference, and with --train-layers freeze the trunk under them."""
    depth = len(policy.layers)
    deepest = max(args.train_layers, args.value_layers)
    require(deepest <= depth, f"--train-layers and --value-layers are at most {depth} here.")
    value_top = copy.deepcopy(policy.layers[depth - args.value_layers :])
    # If the trunk never changes, frozen copies of the layers above it are a whole reference: trlx's hydra.
    copied = args.train_layers if args.kl_coef and not args.reference else 0
    reference_top = copy.deepcopy(policy.layers[depth - copied :]).requires_grad_(False)
    if args.train_layers:
        policy.model.requires_grad_(False)
        policy.layers[-args.train_layers :].requires_grad_(True)
    return value_top, reference_top


def forward_with_copied_layers(policy: ActorCritic, batch: Batch, hydra: bool) -> tuple[Tensor, ...]:
    """The reference's log-probabilities under --train-layers, or else `forward` under --value-layers."""
    if hydra:
        with policy.top_layers(policy.reference_top):
            return policy.predict(batch)[:1]
    logp, entropy, _ = policy.predict(batch)
    with policy.top_layers(policy.value_top):
        return logp, entropy, policy.values(policy.hidden_states(batch))


@dataclass
class Hydra:
    """The reference that shares the policy's frozen trunk."""

    policy: ActorCritic

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        return self.policy.read(episodes, which, hydra=True)[0]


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
        group["lr"] = rate * group.get("lr_factor", 1)  # the value head has one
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
                logp, entropy, value = model(batch)
                loss, stats = ppo_loss(logp, value, args, **inputs)
                (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
            sampler_gap = (inputs.get("old_logp", logp) - batch.sampler_logps).abs()
            meter.average(stats | {"sampler_gap": sampler_gap})
            meter.add("loss", loss / (args.epochs * args.minibatches))
        optimizer_step(policy, optimizer, args, meter, step)


# --- The run ----------------------------------------------------------------------------------------------------------


def varies(rewards: Tensor) -> Tensor:
    """[P] whether a group's scores differ. Do not test std > 0: rounding gives [0.1, 0.1, 0.1] a std of 1e-17."""
    return rewards.nan_to_num(-math.inf).amax(dim=1) > rewards.nan_to_num(math.inf).amin(dim=1)


def report(scores: Tensor, advantages: Tensor, values: Tensor, returns: Tensor, meter: Meter) -> None:
    for name, flat in {"advantage": advantages, "value": values, "return": returns}.items():
        meter.spread(name, flat)
    if len(values) > 1:
        meter.set({"explained_variance": 1 - (returns - values).var() / (returns.var() + 1e-8)})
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


def main(args: Args) -> None:
    args.check()
    torch.manual_seed(args.seed)
    run = Run.from_flags(__file__, args, steps=args.steps)
    task = Task.from_flags(args, max_new_tokens=args.max_new_tokens, steps=args.steps, seed=args.seed, now=run.started)
    run.identify(dataset=task.fingerprint)
    reference_source = task.tokenizer.sibling(args.reference)

    settings = Settings.from_flags(args, task, temperature=args.temperature, sharded=args.parallel == "fsdp")
    policy = ActorCritic(task.tokenizer, settings, args)
    reference: Scorer | None = None
    if args.kl_coef:
        reference = Hydra(policy) if policy.reference_top else policy.reference(reference_source)
    fit_to_memory(policy, [reference], args.parallel, args.shard_size, args.cpu_offload)
    model = wrap(policy, [reference], args)
    body = [weight for weight in (*policy.model.parameters(), *policy.value_top.parameters()) if weight.requires_grad]
    head: dict[str, Any] = {"params": policy.value_head.parameters(), "lr_factor": args.value_lr_factor}
    optimizer = torch.optim.AdamW(
        [{"params": body}, head], betas=args.adam_betas, weight_decay=args.weight_decay, fused=True
    )
    scale, controller = ScoreScale(), KLController()

    done = run.start(policy, optimizer, order=task.order, scale=scale, controller=controller)
    if run.should_evaluate(done):  # before training, or if the run was stopped during an evaluation
        with run.step(done) as meter:
            evaluate(policy, reference, task, args, meter)
    for step in range(done + 1, args.steps + 1):
        with run.step(step) as meter:
            # 1. Completions for each prompt, scored
            episodes = rollout(policy, task, task.next_prompts(args.prompts_per_step), args, meter, step)
            meter.describe(episodes)
            # 2. A reward, a value and an advantage for each token
            experience = prepare(policy, reference, episodes, scale, controller, args, meter)
            # 3. The clipped step, for the policy and its values
            update(model, policy, optimizer, experience, args, meter, step)
            run.end_updates()  # from here on, a signal or a failed reward saves this step
            if run.should_evaluate(step):
                evaluate(policy, reference, task, args, meter)
    run.finish()


if __name__ == "__main__":
    launch(main, Args)
