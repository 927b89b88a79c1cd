"""PPO in one file: Proximal Policy Optimization (Schulman et al., 2017, https://arxiv.org/abs/1707.06347),
as Ziegler et al. (2019, https://arxiv.org/abs/1909.08593) apply it to language models.

Each token is an action. A value head learns to predict the reward that is still to come, and the policy makes a token
more likely if things went better after it than predicted. `load_rows` to `reward` are as in minimal_grpo.py.

It assumes rewards between 0 and 1, because the value starts at 0 and its clip is in the reward's unit. With an offset,
the value's error would act as a penalty on length. ppo.py normalizes the value, and so takes any reward.

    pip install torch transformers tyro
    python minimal_ppo.py

Shapes: B prompts with one completion each, S tokens in the longest prompt, T in the longest completion.
"""

import copy
import inspect
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a name on the Hugging Face hub, or a folder
    dataset: Path | None = None  # JSON lines only, each with a "prompt" and an "answer"; by default, arithmetic
    steps: int = 10  # rollouts in the whole run
    prompts_per_step: int = 32  # B
    max_new_tokens: int = 12  # a completion is cut off after this many tokens
    learning_rate: float = 1e-5  # Adam's step size
    epochs: int = 2  # optimizer steps on each rollout
    clip_low: float = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: float = 0.2  # the ratio is clipped above at 1 plus this
    kl_coef: float = 0.01  # weight of the KL penalty, which keeps the policy near the starting model
    gamma: float = 1.0  # the discount from one token to the next
    gae_lambda: float = 0.95  # 1 trusts the rewards alone, 0 the next value alone
    value_coef: float = 0.1  # weight of the value loss
    value_clip: float = 0.2  # how far a value may move from its old value and still gain
    seed: int = 0  # decides the prompts, the samples and the value head's first weights


def load_rows(dataset: Path | None) -> list[dict[str, str]]:
    if not dataset:
        return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]
    rows = [json.loads(line) for line in dataset.read_text("utf-8-sig").split("\n") if line.strip()]
    for row in rows:
        row["answer"] = str(row["answer"])  # it may be a JSON number
        if not reward(row["answer"], row["answer"], finished=True):
            raise SystemExit(f"`reward` can never accept the answer {row['answer']!r}. Change the data, or `reward`.")
    return rows


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    # A short system message replaces the template's long default, which would slow down every forward pass.
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def pad(sequences: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
    """Token ids as one rectangle, and a mask that is True on real tokens and False on padding."""
    ids = pad_sequence([torch.tensor(s) for s in sequences], batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp(min=0).to(DEVICE), (ids >= 0).to(DEVICE)  # the padding can be any valid id: the mask hides it


@torch.no_grad()
def sample(policy: PreTrainedModel, prompts: list[list[int]], eos: Tensor, max_new_tokens: int) -> list[list[int]]:
    """One completion for each prompt, token by token. A completion that finishes ends with a token from `eos`."""
    ids, attention_mask = pad(prompts, "left")  # [B, S] padded on the left, so all prompts end in the last column
    positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)  # [B, S] padding takes up no position
    # The model stores each token's keys and values in this KV cache. The argument's name depends on the version.
    name = "cache" if "cache" in inspect.signature(policy.forward).parameters else "past_key_values"
    inputs = {name: DynamicCache(config=policy.config), "use_cache": True, "logits_to_keep": 1}
    drawn = ids.new_empty(len(prompts), 0)  # [B, 0] the tokens sampled so far; it grows to [B, T]
    while drawn.shape[1] < max_new_tokens and not torch.isin(drawn, eos).any(dim=1).all():
        logits = policy(ids, attention_mask=attention_mask, position_ids=positions, **inputs).logits[:, -1]
        ids = torch.multinomial(logits.softmax(dim=1), 1)  # [B, 1] the next input: the cache has all earlier tokens
        drawn = torch.cat([drawn, ids], dim=1)
        attention_mask = torch.cat([attention_mask, torch.ones_like(ids, dtype=torch.bool)], dim=1)
        positions = positions[:, -1:] + 1  # [B, 1]
    stops = torch.isin(drawn, eos).long()  # [B, T]
    keep = stops.cumsum(dim=1) - stops == 0  # drop what follows the first stop token
    return [row[mask].tolist() for row, mask in zip(drawn, keep, strict=True)]


def reward(text: str, answer: str, finished: bool) -> float:
    """1 if the completion finished and its last number or word is the answer, and 0 if not."""
    return float(finished and re.findall(r"-?\d+(?:[.,/]\d+)*|[A-Za-z]+", text)[-1:] == [answer])


class ActorCritic(nn.Module):
    """The language model (the actor), with a value head (the critic) on its last hidden state."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        width = model.config.hidden_size
        self.value_head = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))
        for weight in self.value_head[-1].parameters():
            nn.init.zeros_(weight)  # all values start at 0: random ones would be noise in the first advantages

    def forward(self, prompts: list[list[int]], completions: list[list[int]]) -> tuple[Tensor, Tensor]:
        """[B, T] each completion token's log-probability, and the value of the text before that token."""
        prompt_ids, prompt_mask = pad(prompts, "left")  # [B, S]
        targets, mask = pad(completions, "right")  # [B, T]
        # Each position predicts the next token. So we drop the last token, and the last T positions predict `targets`.
        ids = torch.cat([prompt_ids, targets], dim=1)[:, :-1]  # [B, S + T - 1]
        attention_mask = torch.cat([prompt_mask, mask], dim=1)[:, :-1]
        positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        inputs = {"logits_to_keep": targets.shape[1], "output_hidden_states": True}
        output = self.model(ids, attention_mask=attention_mask, position_ids=positions, **inputs)
        logps = output.logits.log_softmax(dim=2)  # [B, T, vocabulary]
        hidden = output.hidden_states[-1][:, -targets.shape[1] :]  # [B, T, width]
        logp = logps.gather(2, targets[:, :, None])[:, :, 0]  # [B, T]
        value = self.value_head(hidden)[:, :, 0]  # [B, T]
        return logp * mask, value * mask  # 0 on padding


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """[B, T] generalized advantage estimation. Both inputs must be 0 on padding: nothing follows a completion."""
    next_values = nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values  # the TD error: how much better than predicted each token did
    for t in reversed(range(advantages.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]  # a token also gets credit for the later TD errors
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """[B, T] shifted and scaled so that the real tokens have mean 0 and std 1."""
    return (values - values[mask].mean()) / (values[mask].var() + 1e-8).sqrt()


@dataclass
class Experience:
    """What stays fixed during the update. Every tensor is [B, T]."""

    mask: Tensor  # True on real tokens
    old_logp: Tensor  # from the policy that sampled the tokens
    old_value: Tensor
    advantage: Tensor  # what the policy learns from
    returns: Tensor  # what the value head learns to predict


def ppo_loss(logp: Tensor, value: Tensor, experience: Experience, args: Args) -> Tensor:
    """`logp` and `value` are [B, T], from the current weights."""
    advantage, returns, old_value = experience.advantage, experience.returns, experience.old_value
    ratio = (logp - experience.old_logp).exp()  # each token's probability now, over its probability when sampled
    clipped_ratio = ratio.clamp(1 - args.clip_low, 1 + args.clip_high)
    # With the smaller of the two terms, a token gains nothing from moving further than the clip.
    policy_loss = -torch.min(ratio * advantage, clipped_ratio * advantage)
    # Likewise, with the larger of two errors, a value gains nothing from moving further than its clip.
    clipped_value = value.clamp(old_value - args.value_clip, old_value + args.value_clip)
    value_loss = torch.max((value - returns).square(), (clipped_value - returns).square()) / 2
    return (policy_loss + args.value_coef * value_loss)[experience.mask].mean()  # the mean over all real tokens


def main(args: Args) -> None:
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    dataset = load_rows(args.dataset)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Eval mode turns dropout off. With dropout, the ratio would differ from 1 before any update.
    policy = ActorCritic(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)).to(DEVICE).eval()
    reference = copy.deepcopy(policy)  # the starting model, which is never trained
    optimizer = torch.optim.Adam(policy.model.parameters(), lr=args.learning_rate, fused=True)
    # The value head starts from nothing, so it needs larger steps than the pretrained model.
    optimizer.add_param_group({"params": policy.value_head.parameters(), "lr": 10 * args.learning_rate})
    # Some chat models, such as Gemma, end their turn with another token than the tokenizer's EOS.
    declared = policy.model.generation_config.eos_token_id or tokenizer.eos_token_id  # one id, or a list of them
    eos = torch.tensor(declared, device=DEVICE).view(-1)
    eos = torch.cat([eos, eos.new_tensor([tokenizer.eos_token_id])])

    for step in range(1, args.steps + 1):
        # 1. Rollout: sample one completion for each of B prompts, and score it.
        rows = random.choices(dataset, k=args.prompts_per_step)
        prompts = [encode(tokenizer, row["prompt"]) for row in rows]
        completions = sample(policy.model, prompts, eos, args.max_new_tokens)
        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        scores = [reward(texts[i], row["answer"], completions[i][-1] in eos) for i, row in enumerate(rows)]

        # 2. Prepare: compute a reward, a value and an advantage for every token.
        _, mask = pad(completions, "right")  # [B, T]
        with torch.no_grad():
            old_logp, old_value = policy(prompts, completions)  # [B, T] each
            ref_logp, _ = reference(prompts, completions)
        kl = old_logp - ref_logp  # [B, T] k1, an estimate of the KL to the reference
        rewards = -args.kl_coef * kl  # [B, T] every token gets the KL penalty
        for i, completion in enumerate(completions):
            rewards[i, len(completion) - 1] += scores[i]  # and the last token also gets the score
        advantages = gae(rewards, old_value, args.gamma, args.gae_lambda)  # [B, T]
        experience = Experience(mask, old_logp, old_value, whiten(advantages, mask), returns=advantages + old_value)

        # 3. Update: in the first epoch the ratio is 1, so the clip acts only in later epochs.
        for _ in range(args.epochs):
            logp, value = policy(prompts, completions)  # [B, T] each
            loss = ppo_loss(logp, value, experience, args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()

        # The first token's value is the critic's prediction from the prompt alone.
        metrics = f"reward {sum(scores) / len(rows):.2f}  value {old_value[:, 0].mean():5.2f}"
        metrics += f"  length {mask.sum() / len(rows):4.1f}  kl {kl[mask].mean():6.3f}"
        print(f"step {step:3}  {metrics}  {rows[0]['prompt']} {texts[0]!r}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
