"""The PPO trainer of TRL 1.12.0, the last version that has one. trl_peer.py runs it."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmark.lib.files import ROOT, Row
from common.errors import require

FOLDER = ROOT / "build/trl-1.12.0"


class Reward(nn.Module):
    """TRL reads the reward from a model's `score` of its last hidden state. Here that state is the reward itself."""

    base_model_prefix = "backbone"

    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self.recorder, self.score = recorder, nn.Identity()

    def backbone(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        start = max(len(episode.prompt.ids) for episode in self.recorder.new_episodes())
        replies = [ids[start:][real[start:]].tolist() for ids, real in zip(input_ids, attention_mask, strict=True)]
        rewards = torch.tensor(self.recorder.reward(replies), device=input_ids.device)
        require(rewards.isfinite().all(), "TRL's PPO needs a score for every completion.")
        return SimpleNamespace(hidden_states=[rewards[:, None, None].expand(*input_ids.shape, 1)])


def trainer(args: Any, recorder: Any, settings: Row) -> Any:
    require(FOLDER.exists(), f"TRL 1.12.0 is missing. Run: pip install --no-deps --target {FOLDER} trl==1.12.0")
    require(not args.max_grad_norm, "TRL's PPO does not clip the gradient. Pass --max-grad-norm 0.")
    require(args.clip_low == args.clip_high, "TRL's PPO has one clip range. Make --clip-low and --clip-high equal.")
    sys.path.insert(0, str(FOLDER))
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": "<peer-pad>"})  # TRL masks it before any model reads it
    require({*recorder.task.tokenizer.stop_ids} == {tokenizer.eos_token_id}, "TRL's PPO stops at one token only.")
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    critic = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=1, dtype=torch.float32)
    # As in ppo.py, the value head starts at 0 and has a higher learning rate.
    nn.init.zeros_(critic.score.weight)
    body = {"params": [*policy.parameters(), *critic.base_model.parameters()]}
    head = {"params": critic.score.parameters(), "lr": args.learning_rate * args.value_lr_factor}
    optimizer = torch.optim.AdamW(
        [body, head], args.learning_rate, args.adam_betas, 1e-8, args.weight_decay, fused=True
    )

    completions = args.prompts_per_step * args.group_size
    config = PPOConfig(
        **settings | {"warmup_steps": args.warmup_steps},  # this trainer's schedule counts rollouts
        total_episodes=args.steps * completions,
        local_rollout_forward_batch_size=completions,
        response_length=args.max_new_tokens,
        temperature=args.temperature,
        stop_token="eos",
        num_ppo_epochs=args.epochs,
        kl_coef=args.kl_coef,
        cliprange=args.clip_low,
        gamma=args.gamma,
        lam=args.gae_lambda,
        vf_coef=args.value_coef,
        cliprange_value=args.value_clip,
        num_sample_generations=0,
    )
    rows = [[{"input_ids": list(p.ids)} for p in step for _ in range(args.group_size)] for step in recorder.drawn]
    options = dict(eval_dataset=rows[0], optimizers=(optimizer, None), callbacks=[recorder])
    made = PPOTrainer(config, tokenizer, policy, None, Reward(recorder), rows[0], critic, **options)
    made.dataloader = [tokenizer.pad(step, return_tensors="pt") for step in rows]  # its own would shuffle
    return made
