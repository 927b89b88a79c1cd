"""Randomly initialised models, for benchmarks that must run offline or on a small model."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

# vocabulary, width, feed-forward width, layers, heads, key heads
SHAPES = {"qwen2.5-0.5b": (151_936, 896, 4864, 24, 14, 2), "small": (8192, 192, 512, 4, 3, 1)}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def build(shape: str, texts: Iterable[str], folder: Path) -> str:
    """Save a model with a tokenizer trained on `texts`. It hardly ever stops, so completions run to the limit."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=8192, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(texts, trainer)
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special).save_pretrained(folder)
    names = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    torch.manual_seed(0)
    config = Qwen2Config(**dict(zip(names, SHAPES[shape], strict=True)), tie_word_embeddings=True, eos_token_id=0)
    Qwen2ForCausalLM(config).save_pretrained(folder)
    return str(folder)
