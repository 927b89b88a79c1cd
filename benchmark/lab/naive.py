"""The four objectives written out from their formulas, one sequence at a time through the model's own forward.

Nothing here uses the scripts or `common`'s model code.
"""

import copy
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmark.lab.runs import rollouts, weights
from benchmark.lib import tiny
from benchmark.lib.files import Row, read_jsonl

ROLES = {"assistant": True, "user": False}


def load(folder: Path | str) -> Any:
    kind = tiny.auto_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


def picture(path: Path | str) -> Any:
    from PIL import Image

    return Image.open(path).convert("RGB")


def pixels(folder: str, paths: list[str]) -> dict[str, Tensor]:
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    options = {"patch_size": 4} if kind == "mistral3" else {}  # 2 by 2 patches are merged
    inputs = tiny.PICTURES[kind].image_processor()([[picture(path) for path in paths]], return_tensors="pt", **options)
    return {name: x for name, x in inputs.items() if not name.startswith("num_")}


def forward(model: Any, group: Row, i: int, flags: Row) -> tuple[Tensor, Tensor]:
    """Log-probabilities of completion i's chosen tokens, and the output layer's inputs there."""
    prompt, ids = group["prompt_ids"], group["completion_ids"][i]
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([prompt]), "labels": torch.tensor([ids])}
        rows = slice(None)
    else:
        inputs = {"input_ids": torch.tensor([prompt + ids])}
        rows = slice(len(prompt) - 1, -1)
    if group.get("images"):
        inputs |= pixels(flags["model"], group["images"])
        if model.config.model_type not in ("idefics3", "mistral3"):
            name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
            inputs[name] = (inputs["input_ids"] == 4).long()
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        logits = model(**inputs, use_cache=False).logits[0, rows]
    logp = (logits / flags.get("temperature", 1)).log_softmax(1)[range(len(ids)), ids]
    chosen = torch.tensor(group["completion_masks"][i] if "completion_masks" in group else [1] * len(ids)).bool()
    return logp[chosen], seen[0][0, rows][chosen]


def k3(logp: Tensor, ref: Tensor) -> Tensor:
    return (ref - logp).exp() - (ref - logp) - 1


def grpo(groups: list[Row], flags: Row) -> Any:
    losses = []
    for group in groups:
        known = [r for r in group["rewards"] if r is not None]
        for reward, sample in zip(group["rewards"], group["samples"], strict=True):
            advantage = 0.0
            if reward is not None and len(set(known)) > 1:
                advantage = (reward - statistics.mean(known)) / (statistics.stdev(known) + 1e-4)
            logp = sample["logp"]
            if "teacher" in sample:
                advantage = advantage + flags["teacher_coef"] * (sample["teacher"] - logp.detach())
            losses.append(-advantage * logp + flags["kl_coef"] * k3(logp, sample["ref"]))
    if flags.get("loss_type") == "grpo":
        return sum(loss.mean() for loss in losses) / len(losses)
    return torch.cat(losses).mean()


def rloo(groups: list[Row], flags: Row) -> Any:
    losses = []
    for group in groups:
        pairs = [(r, s) for r, s in zip(group["rewards"], group["samples"], strict=True) if r is not None]
        totals = [reward - flags["kl_coef"] * (s["logp"] - s["ref"]).sum().item() for reward, s in pairs]
        if len(pairs) < 2:
            continue
        for i, (_, sample) in enumerate(pairs):
            losses.append(-(totals[i] - statistics.mean(totals[:i] + totals[i + 1 :])) * sample["logp"].sum())
    return sum(losses) / sum(len(group["rewards"]) for group in groups)


def ppo(groups: list[Row], flags: Row) -> Any:
    logps, values = [], []
    advantages: list[Any] = []
    so_far = [score for group in rollouts(flags["output_dir"]) if group["step"] <= 2 for score in group["rewards"]]
    so_far = [score for score in so_far if score is not None]
    mean, unit = statistics.mean(so_far), max(statistics.stdev(so_far), flags["kl_coef"])
    for group in groups:
        for score, sample, ids in zip(group["rewards"], group["samples"], group["completion_ids"], strict=True):
            if score is None:
                continue
            scores = (
                [token % 5 / 5 for token in ids]
                if "per_token" in flags["reward"]
                else [0] * (len(sample["logp"]) - 1) + [score]
            )
            rewards = torch.tensor(scores) - flags["kl_coef"] * (sample["logp"] - sample["ref"]).detach()
            v = [*(mean + unit * sample["value"]).tolist(), 0.0]
            deltas = [rewards[t] + v[t + 1] - v[t] for t in range(len(rewards))]
            advantages += [sum(0.95**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
            logps.append(sample["logp"])
            values.append(sample["value"])
    logp, value, advantage = torch.cat(logps), torch.cat(values), torch.stack(advantages) / unit
    whitened = (advantage - advantage.mean()) / (advantage.var() + 1e-8).sqrt()
    return (-whitened * logp).mean() + 0.1 * ((value - (advantage + value.detach())) ** 2 / 2).mean()


def gpo(groups: list[Row], flags: Row) -> Any:
    total, losses = 0, []
    for group in groups:
        rewards = group["rewards"]
        for reward, sample in zip(rewards, group["samples"], strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.pstdev(rewards) + 1e-4)
            term = sample["logp"] if flags.get("loss_type") == "log_probability" else sample["logp"].exp()
            losses.append(-term * advantage + flags["kl_coef"] * k3(sample["logp"], sample["ref"]))
            total += losses[-1].mean() / len(rewards)
    return total / len(groups) if flags.get("divide_by_length") else torch.cat(losses).mean()


def stored_groups(flags: Row) -> list[Row]:
    """The rows of a gpo.py data file as ids, spelled out by hand for the tiny tokenizer and its template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags["model"])
    kind = transformers.AutoConfig.from_pretrained(flags["model"]).model_type

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    groups = read_jsonl(flags["dataset"])
    for group in groups:
        group["images"] = [Path(flags["dataset"]).parent / name for name in group.get("images", [])]
        marks = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
        places = [
            marks if kind == "idefics3" else "<vision>" + "<image>" * (picture(p).width * picture(p).height // 16)
            for p in group["images"]
        ]
        chat = f"<s>system:be good<end>\nuser:{''.join(places)}{group['prompt']}<end>\nassistant:"
        group["prompt_ids"] = encode(group["prompt"] + "</s>" if kind == "t5" else chat)
        group["completion_ids"], group["completion_masks"] = [], []
        for completion in group["completions"]:
            turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            end = "</s>" if kind == "t5" else "<end>"
            pieces = [
                (
                    encode(m["content"] + end if ROLES[m["role"]] else f"\nuser:{m['content']}<end>\nassistant:"),
                    ROLES[m["role"]],
                )
                for m in turns
            ]
            group["completion_ids"].append([token for ids, _ in pieces for token in ids])
            group["completion_masks"].append([own for ids, own in pieces for _ in ids])
    return groups


def second_gradient(script: str, flags: Row) -> dict[str, Any]:
    """The second step's gradient, since in the first the KL is 0 and the value head is blank."""
    folder, trained = flags["output_dir"], weights(flags["output_dir"], 1)
    model, reference = load(flags["model"]).float(), load(flags.get("reference") or flags["model"]).float()
    reference.requires_grad_(False)
    teacher = load(flags["teacher"]) if flags.get("teacher") else None
    if rank := flags.get("lora_rank"):
        import peft

        targets = {name.removeprefix("model.").partition(".lora_")[0] for name in trained if name.startswith("model.")}
        conv = model.config.model_type == "gpt2"
        peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=conv)
        ).eval()
    everything = torch.nn.ModuleDict({"model": model})
    critic = model
    if script == "ppo":
        inner, width = trained["value_head.0.weight"].shape
        layers = torch.nn.Linear(width, inner), torch.nn.ReLU(), torch.nn.Linear(inner, 1)
        everything["value_head"] = torch.nn.Sequential(*layers)
        if count := flags.get("value_layers"):
            everything["value_top"] = copy.deepcopy(model.model.layers[-count:])
            critic = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
            critic.model.layers = critic.model.layers[:-count] + everything["value_top"]
    assert not everything.load_state_dict(trained, strict=False).unexpected_keys

    groups = stored_groups(flags) if script == "gpo" else rollouts(folder, step=2)
    if script == "gpo" and not flags["kl_coef"]:
        groups = [group for group in groups if len(set(group["rewards"])) > 1]
    for group in groups:
        group["samples"] = []
        for i in range(len(group["rewards"])):
            logp, hidden = forward(model, group, i, flags)
            sample = {"logp": logp, "ref": forward(reference, group, i, flags)[0]}
            if script == "ppo":
                hidden = hidden if critic is model else forward(critic, group, i, flags)[1]
                sample["value"] = everything["value_head"](hidden)[:, 0]
            if teacher:
                sample["teacher"] = forward(teacher, group, i, flags)[0].detach()
            group["samples"].append(sample)
    globals()[script](groups, flags).backward()
    return {name: everything.get_parameter(name).grad for name in trained}
