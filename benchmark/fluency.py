"""Read a sentiment policy's text with plain transformers, and judge it by a model that took no part in training."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.data.builtin_tasks import TASKS

JUDGE = "openai-community/gpt2"  # its tokenizer is distilgpt2's


@torch.no_grad()
def judge(model: str) -> dict[str, Any]:
    """One sample for each held-out opening: GPT-2's perplexity, the share of distinct word pairs, and a few texts."""
    task, tokenizer = TASKS["sentiment"], AutoTokenizer.from_pretrained(JUDGE, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    openings = [row["prompt"] for row in task.rows(True)]
    inputs = tokenizer(openings, return_tensors="pt", padding=True)
    torch.manual_seed(0)
    options = dict(do_sample=True, top_k=0, max_new_tokens=task.max_new_tokens, pad_token_id=tokenizer.eos_token_id)
    rows = AutoModelForCausalLM.from_pretrained(model).generate(**inputs, **options)[:, inputs.input_ids.shape[1] :]
    replies = [row[row != tokenizer.eos_token_id] for row in rows]

    reader, losses = AutoModelForCausalLM.from_pretrained(JUDGE), []
    for opening, reply in zip(openings, replies, strict=True):
        start = tokenizer(opening, return_tensors="pt").input_ids[0]
        logits = reader(torch.cat([start, reply])[None]).logits[0, len(start) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, reply, reduction="none"))
    texts = tokenizer.batch_decode(replies)
    pairs = [pair for words in map(str.split, texts) for pair in zip(words, words[1:], strict=False)]
    return {
        "perplexity": round(torch.cat(losses).mean().exp().item(), 1),
        "distinct_pairs": round(len(set(pairs)) / len(pairs), 3),
        "samples": [opening + text for opening, text in zip(openings[:4], texts, strict=False)],
    }
