"""Randomly initialised models, for benchmarks that must run offline or on a small model."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# family, vocabulary, width, feed-forward width, layers, heads, key heads
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 151_936, 896, 4864, 24, 14, 2),
    "qwen3-1.7b": ("qwen3", 151_936, 2048, 6144, 28, 16, 8),
    "small": ("qwen2", 8192, 192, 512, 4, 3, 1),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def build(
    shape: str, texts: Iterable[str], folder: Path, dtype: torch.dtype = torch.float32, narrow: bool = False
) -> str:
    """Save a model with a tokenizer trained on `texts`. It hardly ever stops, so completions run to the limit.

    A `narrow` one has the shape's layers and heads, and so its operations, at toy widths.
    """
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=8192, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(texts, trainer)
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special).save_pretrained(folder)
    family, vocabulary, width, feed_forward, layers, heads, key_heads = SHAPES[shape]
    if narrow:
        vocabulary, width, feed_forward = inner.get_vocab_size(), 4 * heads, 32
    config = AutoConfig.for_model(
        family,
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=width // heads,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return str(folder)
