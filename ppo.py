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
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.data.builtin_tasks import default_max_new_tokens, default_reward
from common.data.prompts import PromptFormat
from common.episodes import Episode, Prompt, token_owners
from common.errors import require
from common.models.loader import Source
from common.models.packing import Batch
from common.policy import Policy, Scorer, Settings
from common.run.cli import launch, with_flags
from common.run.lifecycle import Run
from common.run.metrics import Meter
from common.sampling.draws import draw, random_numbers
from common.task import Task, new_episodes


@dataclass
class Args:
    """Train a language model with PPO."""

    clip_low: float = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: float = 0.2  # the ratio is clipped above at 1 plus this
    kl_coef: float = 0.01  # weight of the KL to the reference; 0 builds no reference
    kl_target: float | None = None  # adapt the weight until a completion's summed KL is this
    kl_horizon: int = 10_000  # completions over which the weight adapts
    truncation_penalty: float = 0.0  # taken off the reward of a completion that did not finish
    reward_clip: float | None = None  # clip the scores to plus or minus this
    scale_rewards: Literal["none", "running", "first_batch"] = "none"  # whose deviation then divides them
    gamma: float = 1.0  # the discount from one token to the next
    gae_lambda: float = 0.95  # 1 trusts the rewards alone, 0 the next value alone
    value_clip: float = 0.2  # how far a value may move from the rollout's and still gain
    value_coef: float = 0.1  # weight of the value loss
    value_lr_factor: float = 10.0  # the new value head learns this many times faster than the rest
    train_layers: int = 0  # train only this many top layers; 0 trains all weights
    value_layers: int = 0  # the value head gets its own copy of this many top layers

    steps: int = 30  # rollouts in the whole run; 0 only evaluates
    prompts_per_step: int = 8  # over all ranks
    group_size: int = 8  # completions for each prompt
    epochs: int = 2  # passes over a rollout
    minibatches: int = 1  # optimizer steps in each pass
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

    dataset: tuple[str, ...] = ("arithmetic",)  # arithmetic, sentiment, files, or hub ids as ID[:CONFIG[:SPLIT]]
    eval_dataset: tuple[str, ...] = ()  # held-out data; a built-in task brings its own
    prompt: str | None = None  # a template over columns, such as "Solve: {question}"
    system_prompt: str | None = None  # a system message for every prompt
    answer_column: str | None = None  # dotted path of the gold answer
    max_prompt_tokens: int = 1024  # longer prompts are dropped
    reward: tuple[str, ...] = ()  # built-in names, file.py:function or model:ID[:LABEL]; by default the task's
    reward_weights: tuple[float, ...] = ()  # one for each reward; by default all 1
    env: str | None = None  # file.py:function that answers the policy's turns
    max_turns: int = 4  # the most turns of the policy, with an environment

    max_new_tokens: int | None = None  # in one turn; by default 256, or the built-in task's
    temperature: float = 1.0  # divides the logits, in sampling and in training
    top_k: int = 0  # sample among this many likeliest tokens; 0 keeps all
    top_p: float = 1.0  # sample among the likeliest tokens that hold this much probability
    stop: tuple[str, ...] = ()  # strings that end a completion, as the stop tokens do

    micro_batch_tokens: int | None = None  # in one pass; by default the longest prompt plus 4096, or 768 on a CPU
    sample_rows: int = 256  # the most completions that a rank samples at once
    parallel: Literal["ddp", "fsdp"] = "ddp"  # copy the model to every rank, or shard it
    shard_size: int | None = None  # FSDP shards over this many ranks and replicates across such groups
    cpu_offload: bool = False  # FSDP keeps weights and optimizer state on the CPU
    activation_checkpointing: bool = False  # compute each layer again in the backward pass
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the computation; auto is bfloat16 on a GPU
    fast_path: bool = True  # use packed rows and shared prompts where the model allows
    compile: bool = False  # compile the layers and the decode step

    seed: int = 0  # decides the order of prompts and every sample
    output_dir: str | None = None  # by default a new folder under runs/
    resume: bool = False  # go on from the newest whole checkpoint in the folder, if there is one
    save_every: int = 50  # steps between checkpoints; the last step always has one
    keep_checkpoints: int = 2  # older ones are deleted
    eval_every: int = 20  # steps between evaluations, beside the first and the last
    eval_prompts: int | None = None  # evaluate on no more than this many
    eval_greedy: bool = False  # evaluate with the likeliest tokens instead of samples
    save_rollouts: bool = False  # write every group to rollouts.jsonl
    track: bool = False  # mirror the metrics to Weights & Biases
    profile: bool = False  # write a torch profiler trace of one step

    def __post_init__(self) -> None:
        self.reward = self.reward or default_reward(self.dataset)
        if self.max_new_tokens is None:
            self.max_new_tokens = default_max_new_tokens(self.dataset)

    def check(self) -> None:
        require(self.reward != ("none",), "--reward none leaves nothing to learn from.")
        require(self.kl_coef or not self.kl_target, "--kl-target needs a --kl-coef above 0 to start from.")
        require(not (self.train_layers and self.lora_rank), "--train-layers does not work with --lora-rank.")


class ActorCritic(Policy):
    """The policy with a value head. An export holds the language model alone, and checkpoints hold the rest."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, args: Args) -> None:
        super().__init__(tokenizer, settings)
        depth = len(self.layers)
        require(
            max(args.train_layers, args.value_layers) <= depth,
            f"--train-layers and --value-layers are at most {depth} here.",
        )
        self.value_top = copy.deepcopy(self.layers[depth - args.value_layers :])  # empty, and so false, for 0
        # If the trunk never changes, frozen copies of the layers above it are a whole reference: the hydra.
        copied = args.train_layers if args.kl_coef and not args.reference else 0
        self.reference_top = copy.deepcopy(self.layers[depth - copied :]).requires_grad_(False)
        if args.train_layers:
            self.model.requires_grad_(False)
            self.layers[-args.train_layers :].requires_grad_(True)
        width = self.model.get_output_embeddings().weight.shape[1]
        output = nn.Linear(2 * width, 1)
        for weight in output.parameters():
            nn.init.zeros_(weight)  # random values would be noise in the first advantages
        self.value_head = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), output)

    def forward(self, batch: Batch, hydra: bool = False) -> tuple[Tensor, ...]:
        """Log-probabilities, entropies and values, each [n]. A token's value is that of the state before it."""
        if hydra:
            with self.top_layers(self.reference_top):
                return self.predict(batch)[:1]
        logp, entropy, hidden = self.predict(batch)
        if self.value_top:
            with self.top_layers(self.value_top):
                hidden = self.hidden_states(batch)
        with self.autocast():
            return logp, entropy, self.value_head(hidden)[:, 0].float()


@dataclass
class Hydra:
    """The reference that shares the policy's frozen trunk."""

    policy: ActorCritic

    def log_probs(self, episodes: Sequence[Episode], which: Iterable[int] | None = None) -> Tensor:
        return self.policy.read(episodes, which, hydra=True)[0]


def sample(policy: Policy, episodes: Sequence[Episode], args: Args) -> None:
    """Add one turn to each episode, token by token."""
    assert args.max_new_tokens
    uniforms = random_numbers(episodes, args.max_new_tokens)
    decoder = policy.sampler.decoder(episodes, args.max_new_tokens)
    for t in range(args.max_new_tokens):
        logps = (decoder.logits / args.temperature).log_softmax(dim=1)  # [live, vocabulary]
        tokens = draw(logps, uniforms[decoder.live, t], args.top_k, args.top_p, policy.tokenizer.placeholder_ids)
        live = [episodes[i] for i in decoder.live]
        for episode, token, logp in zip(live, tokens.tolist(), logps.gather(1, tokens[:, None]).tolist(), strict=True):
            episode.append(token, logp[0])
            episode.finished = policy.tokenizer.stops(episode)
        finished = [episode.finished for episode in live]
        if all(finished) or t + 1 == args.max_new_tokens:
            break
        decoder.advance(tokens, finished)


def rollout(
    policy: Policy, task: Task, prompts: Sequence[Prompt], args: Args, meter: Meter, step: int, attempt: int = 0
) -> list[Episode]:
    """Sample and score a group for each prompt. The ranks share the work, and each gets all B episodes."""
    # `attempt` gives a second rollout in the same step its own random numbers.
    mine = new_episodes(prompts, args.group_size, seed=(args.seed, step, attempt))
    with meter.time("sample"), policy.sampler.current_weights():
        going = mine
        while going:  # once, unless an environment asks for more turns
            for start in range(0, len(going), args.sample_rows):
                sample(policy, going[start : start + args.sample_rows], args)
            going = task.respond(going)
    with meter.time("reward"):
        task.score(mine, step)
        return ranks.gather(mine)


def varies(rewards: Tensor) -> Tensor:
    """[P] whether a group's scores differ. Its deviation cannot tell: three times 0.1 has one of 1e-17."""
    return rewards.nan_to_num(-math.inf).amax(dim=1) > rewards.nan_to_num(math.inf).amin(dim=1)


@dataclass
class ScoreScale:
    """The moments of all scores so far, and the deviation of the first batch that had one."""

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
        """While all scores are equal there is no deviation, and they are left as they are."""
        running = math.sqrt(self.squares / max(self.count - 1, 1))
        return {"none": 1.0, "running": running, "first_batch": self.first_batch}[kind] or 1.0


@dataclass
class KLController:
    """Raises the KL's weight while the KL is above its target, and lowers it while below."""

    factor: float = 1.0  # on --kl-coef

    def update(self, kl: float, completions: int, target: float, horizon: int) -> None:
        error = min(max(kl / target - 1, -0.2), 0.2)
        self.factor *= 1 + error * min(completions / horizon, 1)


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


def gae(rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, lam: float) -> Tensor:
    """[N] generalised advantage estimates (Schulman et al., 2016), over the policy's own tokens."""
    # As [B, T], where the zeros after a completion's end are just the rewards and values that belong there.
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


def prepare(
    policy: ActorCritic,
    reference: Scorer | None,
    episodes: list[Episode],
    scale: ScoreScale,
    controller: KLController,
    args: Args,
    meter: Meter,
) -> Experience:
    """From scored episodes to the inputs of the loss."""
    old_logp, _, old_value = policy.read(episodes)  # [N] each, afresh: the sampler's differ by rounding
    values = old_value.double().cpu()

    # 1. A reward for every token.
    rewards = token_scores(episodes, scale, args)
    if reference:
        kl, kl_coef = (old_logp - reference.log_probs(episodes)).double().cpu(), args.kl_coef * controller.factor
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

    for name, flat in {"advantage": advantages, "value": values, "return": returns}.items():
        meter.spread(name, flat[scored])
    if scored.sum() > 1:
        meter.set({"explained_variance": 1 - (returns - values)[scored].var() / (returns[scored].var() + 1e-8)})
    meter.set({"constant_groups": (~varies(scores.view(-1, args.group_size))).double().mean()})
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
    plain, bounded = ratio * advantage, ratio.clamp(1 - args.clip_low, 1 + args.clip_high) * advantage
    clipped = bounded < plain  # no gain from moving further than the clip
    policy_loss = -torch.where(clipped, bounded, plain)

    error = (value - returns).square()
    bounded_error = (value.clamp(old_value - args.value_clip, old_value + args.value_clip) - returns).square()
    value_clipped = bounded_error > error  # likewise
    value_loss = torch.where(value_clipped, bounded_error, error) / 2

    stats = {"ratio": ratio, "clip_fraction": clipped, "policy_loss": policy_loss}
    stats |= {"value_error": error, "value_clip_fraction": value_clipped, "value_loss": value_loss}
    return (weight * (policy_loss + args.value_coef * value_loss)).sum(), stats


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


def minibatches(args: Args, step: int) -> Iterator[list[int]]:
    """The completions of each optimizer step. Groups are shuffled whole, so they can still share their prompt."""
    rng = np.random.default_rng([args.seed, step])
    completions = np.arange(args.prompts_per_step * args.group_size).reshape(-1, args.group_size)
    for _ in range(args.epochs):
        yield from (part.tolist() for part in np.array_split(rng.permutation(completions).flatten(), args.minibatches))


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
    for minibatch in minibatches(args, step):
        # The weights count the whole minibatch, so how it is split over passes and ranks cannot matter.
        weights = torch.zeros_like(experience.lengths)
        weights[minibatch] = loss_weights(experience.lengths[minibatch], args)
        tokens = experience.tokens | {"weight": weights[owner].float().to(ranks.device())}
        batches = policy.micro_batches(experience.episodes, [i for i in minibatch if i in experience.useful])
        for batch in batches:
            inputs = {name: flat[batch.index] for name, flat in tokens.items()}
            # DDP exchanges gradients only after the last pass.
            with model.no_sync() if isinstance(model, DDP) and batch is not batches[-1] else nullcontext():
                logp, entropy, value = model(batch)
                loss, stats = ppo_loss(logp, value, args, **inputs)
                (loss * ranks.world_size()).backward()  # DDP and FSDP average over ranks, and we want the sum
            sampler_gap = (inputs.get("old_logp", logp) - batch.sampler_logps).abs()
            meter.average(stats | {"entropy": entropy, "sampler_gap": sampler_gap})
            meter.add("loss", loss / (args.epochs * args.minibatches))
        optimizer_step(policy, optimizer, args, meter, step)


def evaluate(policy: Policy, reference: Scorer | None, task: Task, args: Args, meter: Meter) -> None:
    """One completion for each held-out prompt, from the same random numbers every time."""
    if task.held_out:
        once = replace(args, group_size=1, top_k=1 if args.eval_greedy else args.top_k)
        with meter.time("eval"):
            episodes = rollout(policy, task, task.held_out, once, Meter(), step=0)
            meter.describe(episodes, held_out=True)
            if reference:
                meter.set({"eval/kl": (policy.log_probs(episodes) - reference.log_probs(episodes)).mean()})


def main(args: Args) -> None:
    args.check()
    torch.manual_seed(args.seed)
    flags = asdict(args)  # with_flags(flags, Thing) gives Thing the flags that its keyword arguments name
    run = with_flags(flags, Run, "ppo", flags)
    tokenizer = with_flags(flags, Tokenizer, Source(args.model, args.trust_remote_code), now=run.started)
    reference_source = tokenizer.sibling(args.reference)
    task = with_flags(flags, Task, with_flags(flags, PromptFormat, tokenizer))
    run.identify(dataset=task.fingerprint)

    policy = ActorCritic(
        tokenizer, with_flags(flags, Settings, longest=task.longest, longest_prompt=task.longest_prompt), args
    )
    reference: Scorer | None = None
    if args.kl_coef:
        reference = Hydra(policy) if policy.reference_top else policy.reference(reference_source)
    model = wrap(policy, [reference], args)
    trainable = [
        weight for weight in (*policy.model.parameters(), *policy.value_top.parameters()) if weight.requires_grad
    ]
    head: dict[str, Any] = {"params": policy.value_head.parameters(), "lr_factor": args.value_lr_factor}
    optimizer = torch.optim.AdamW([{"params": trainable}, head], weight_decay=args.weight_decay, fused=True)

    scale, controller = ScoreScale(), KLController()
    done = run.start(policy, optimizer, order=task.order, scale=scale, controller=controller)
    if done == 0:
        with run.step(0) as meter:
            evaluate(policy, reference, task, args, meter)
    for step in range(done + 1, args.steps + 1):
        with run.step(step) as meter:
            with meter.time("step"):
                episodes = rollout(policy, task, task.next_prompts(args.prompts_per_step), args, meter, step)
                meter.describe(episodes)
                with meter.time("prepare"):
                    experience = prepare(policy, reference, episodes, scale, controller, args, meter)
                with meter.time("update"):
                    update(model, policy, optimizer, experience, args, meter, step)
            if run.evaluation_due(step):
                evaluate(policy, reference, task, args, meter)
    run.finish()


if __name__ == "__main__":
    launch(main, Args)
