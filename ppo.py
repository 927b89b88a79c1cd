"""Proximal Policy Optimization (Schulman et al., 2017, https://arxiv.org/abs/1707.06347), as Ziegler et al.
(2019, https://arxiv.org/abs/1909.08593) apply it to language models.

Each token is an action, and a learned value V is the baseline:

    r_t  = score_t - kl_coef * (log p_old - log p_reference)
    A_t  = sum over k of (gamma * lambda)^k * (r + gamma * V_next - V) at t + k, whitened over the step
    loss = mean over tokens of -min(rho * A, clip(rho) * A) + value_coef * (V - return)^2 / 2

where rho is a token's current probability divided by that at sampling, and the value's error is clipped too.
V = mean + std * (the value head's output), with the running mean and std of the scores, and its error is measured in
stds. So the run does not depend on the reward's zero. It depends on the reward's unit only through `--kl-coef`.

Departures from the papers: the value is normalized in that way, the value head shares the policy's trunk, there is
no entropy bonus, and the KL coefficient is fixed unless `--kl-target` is set.

    torchrun ppo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset arithmetic

Shapes: P prompts, G completions for each, B = P * G, N tokens chosen in the step, n in one micro-batch,
and `live` rows still sampling. Every rank holds the whole rollout, so advantages need no communication.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from common import Batch, Meter, Run, Tokenizer, check_merge, check_sharding, draw, fit_to_memory, launch, ranks, timed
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
    """Train a language model with PPO."""

    # A type such as Positive[int] gives a flag its range. A Fixed flag cannot change on a resume.

    # What most runs set
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hugging Face Hub id or a local folder
    dataset: tuple[str, ...] = ("arithmetic",)  # arithmetic, sentiment, files, or hub ids as ID[:CONFIG[:SPLIT]]
    reward: tuple[str, ...] = ()  # a built-in such as answer, file.py:function or model:ID[:LABEL]; see docs/data.md
    output_dir: str | None = None  # by default a new folder in runs/; one that holds a run needs --resume
    steps: NonNegative[int] = 30  # in total, with those before a resume; 0 only evaluates
    learning_rate: NonNegative[float] = 1e-5  # AdamW's peak learning rate

    # The paper
    clip_low: AtMostOne[float] = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: NonNegative[float] = 0.2  # the ratio is clipped above at 1 plus this
    epochs: Positive[int] = 2  # how many times each rollout is used
    minibatches: Positive[int] = 1  # optimizer steps in each epoch
    gamma: AtMostOne[float] = 1.0  # the discount from one token to the next
    gae_lambda: AtMostOne[float] = 0.95  # 1 trusts the rewards alone, 0 the next value alone
    value_coef: NonNegative[float] = 0.1  # weight of the value loss
    value_clip: NonNegative[float] = 0.2  # a value that moves more stds than this from the rollout's gets no gradient
    value_lr_factor: NonNegative[float] = 10.0  # the new value head learns this many times faster than the rest
    normalize_values: Fixed[bool] = True  # the value head predicts in units of the scores' running mean and std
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
    warmup_steps: NonNegative[int] = 5  # steps over which the learning rate rises to its peak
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
        require(self.kl_coef or not self.kl_target, "--kl-target needs a --kl-coef above 0 to start from.")
        require(not (self.train_layers and self.lora_rank), "--train-layers does not work with --lora-rank.")
        if self.epochs * self.minibatches == 1:
            clips = ["clip_low", "clip_high", "value_clip"]
            warn_if_set(self, clips, "a clip acts only with --epochs or --minibatches above 1")
        if not self.kl_target:
            warn_if_set(self, ["kl_horizon"], "there is no --kl-target")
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

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))

    def divisor(self, kind: str) -> float:
        """For --scale-rewards. While all scores are equal their std is 0, so they are left as they are."""
        return {"none": 1.0, "running": self.std, "first_batch": self.first_batch}[kind] or 1.0


def value_units(scale: ScoreScale, args: Args) -> tuple[float, float]:
    """The value is zero + unit * (the value head's output). So a new head, whose output is 0, predicts the mean score.

    If it predicted a score of 0, GAE would give most of that error to the last tokens: a reward or penalty for length.
    """
    if not args.normalize_values:
        return 0.0, 1.0
    divisor = scale.divisor(args.scale_rewards)
    unit = max(scale.std / divisor, args.kl_coef)  # if the scores hardly differ, the returns still differ by the KL
    return scale.mean / divisor, unit or 1.0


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
    scale: ScoreScale,
    controller: "KLController",
    args: Args,
    meter: Meter,
) -> Experience:
    """From scored episodes to the inputs of the loss."""
    old_logp, _, old_value = policy.read(episodes)  # [N] each, computed again: the sampler's differ by rounding

    # 1. A reward [N] for every token: the completion's score on its last token, and a KL penalty on each.
    rewards = token_scores(episodes, scale, args)  # this also adds the scores to `scale`
    if reference:
        kl = (old_logp - reference.log_probs(episodes)).double().cpu()  # [N]
        kl_coef = args.kl_coef * controller.factor  # the factor is 1 without --kl-target
        rewards -= kl_coef * kl
        meter.set({"kl": kl.mean(), "kl_coef": kl_coef})
        if args.kl_target:
            controller.update(kl.sum().item() / len(episodes), len(episodes), args.kl_target, args.kl_horizon)

    # 2. Advantages, and the returns that the value head is to learn, both in the reward's units.
    zero, unit = value_units(scale, args)
    values = zero + unit * old_value.double().cpu()
    advantages = gae(rewards, values, [episode.length for episode in episodes], args.gamma, args.gae_lambda)
    returns = advantages + values

    # 3. Whitening. An unscored completion has no known return, so it is left out here and in the loss.
    scores = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)  # [B]
    scored = scores.isfinite()[token_owners(episodes)]  # [N]
    advantages[scored] = whiten(advantages[scored] / unit)

    report(scores.view(-1, args.group_size), advantages[scored], values[scored], returns[scored], meter)  # only metrics
    tokens = {"old_logp": old_logp, "advantage": advantages.to(old_logp)}
    tokens |= {"old_value": old_value, "returns": ((returns - zero) / unit).to(old_logp)}  # in the value head's units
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
                logp, entropy, value = model(batch)
                loss, stats = ppo_loss(logp, value, args, **inputs)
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

    # With --resume, this loads the newest checkpoint. Checkpoints hold all that is passed here.
    done = run.start(policy, optimizer, order=task.order, scale=scale, controller=controller)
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
            # 1. Completions for each prompt, scored
            with run.may_stop(after=step - 1):  # a resume repeats this step, with the same prompts
                episodes = rollout(policy, task, task.next_prompts(args.prompts_per_step), args, meter, step)
            meter.describe(episodes)
            # 2. A reward, a value and an advantage for each token
            experience = prepare(policy, reference, episodes, scale, controller, args, meter)
            meter.describe_advantages(experience.episodes, experience.tokens["advantage"])
            # 3. The clipped step, for the policy and its values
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
