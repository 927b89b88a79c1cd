"""Tiny random models with a tokenizer of single characters, built on demand."""

import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, processors

SPECIAL = [
    "<s>",
    "</s>",
    "<end>",
    "<unk>",
    "<image>",
    "<video>",
    "<vision>",
    "<fake_token_around_image>",
    "<global-img>",
]
VOCABULARY = {
    token: i for i, token in enumerate([*SPECIAL, *string.ascii_lowercase, *string.digits, *" \n:+-=?.", "ab"])
}
# Several stop tokens, so that a random model's completions differ in length.
STOPS = [VOCABULARY[token] for token in ("</s>", "<end>", "x", "y", "z", "q", "j")]
TEMPLATE = (
    "<s>{% if messages[0].role != 'system' %}system:be good<end>\n{% endif %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}call {{ call.name }}{% endfor %}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
IDS: dict[str, Any] = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
SHAPE = IDS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = SHAPE | {
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_dropout": 0.3,
}
GEMMA = ATTENTION | {
    "head_dim": 8,
    "final_logit_softcapping": 2.0,
    "attn_logit_softcapping": 1.0,
    "query_pre_attn_scalar": 5,
}
QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CONFIGS: dict[str, Callable[[], Any]] = {
    "llama": lambda: tf.LlamaConfig(**ATTENTION, tie_word_embeddings=True),
    "qwen2": lambda: tf.Qwen2Config(**ATTENTION),
    "qwen3": lambda: tf.Qwen3Config(**ATTENTION, head_dim=16),
    "gpt2": lambda: tf.GPT2Config(**IDS, n_embd=32, n_layer=2, n_head=4, n_positions=128, initializer_range=0.2),
    "gemma2": lambda: tf.Gemma2Config(**GEMMA),
    "phi": lambda: tf.PhiConfig(**ATTENTION),  # its output layer has a bias
    "granite": lambda: tf.GraniteConfig(**ATTENTION, logits_scaling=3.0),
    "mixtral": lambda: tf.MixtralConfig(**ATTENTION, num_local_experts=4),
    "window": lambda: tf.MistralConfig(**ATTENTION, sliding_window=12),
    "bloom": lambda: tf.BloomConfig(**SHAPE, n_head=4),
    "mamba": lambda: tf.MambaConfig(**SHAPE, state_size=4),
    "t5": lambda: tf.T5Config(**IDS, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0),
    "idefics3": lambda: tf.Idefics3Config(
        text_config=ATTENTION | {"model_type": "llama"},
        vision_config=VISION | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2},
        image_token_id=4,
        pad_token_id=1,
    ),
    "qwen2_vl": lambda: tf.Qwen2VLConfig(
        text_config=ATTENTION | QWEN_ROPE,
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
            "initializer_range": 0.2,
        },
        image_token_id=4,
        video_token_id=5,
        vision_start_token_id=6,
    ),
}
LOADERS = {"t5": tf.AutoModelForSeq2SeqLM} | dict.fromkeys(("idefics3", "qwen2_vl"), tf.AutoModelForImageTextToText)


def make_tokenizer(template: str | None = TEMPLATE, wrap: str = "<s> $A", **options: Any) -> Any:
    inner = Tokenizer(models.BPE(VOCABULARY, [("a", "b")], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens(SPECIAL)
    inner.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 0), ("</s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special, **options)


def save_processor(name: str, folder: Path) -> None:
    if name == "idefics3":
        images = tf.Idefics3ImageProcessorPil(
            do_image_splitting=False, size={"longest_edge": 16}, max_image_size={"longest_edge": 16}
        )
        template = TEMPLATE.replace("IMAGE", "'<image>'")
        tf.Idefics3Processor(images, make_tokenizer(template), image_seq_len=4, chat_template=template).save_pretrained(
            folder
        )
    else:
        tokens = {"image_token": "<image>", "video_token": "<video>"}
        make_tokenizer(TEMPLATE.replace("IMAGE", "'<vision><image>'"), extra_special_tokens=tokens).save_pretrained(
            folder
        )
        tf.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 256}).save_pretrained(
            folder
        )


def build(
    name: str, folder: Path, seed: int = 0, dtype: torch.dtype = torch.float32, tokenizer: Any = None, **changes: Any
) -> str:
    torch.manual_seed(seed)
    config = CONFIGS[name]()
    config.update(changes)
    model = LOADERS.get(name, tf.AutoModelForCausalLM).from_config(config).to(dtype)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("bias") and "dt_proj" not in key:
                weight.normal_(std=0.2)
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(folder)
    if name in ("idefics3", "qwen2_vl"):
        save_processor(name, folder)
    else:
        (tokenizer or (make_tokenizer(None, "$A </s>") if name == "t5" else make_tokenizer())).save_pretrained(folder)
    return str(folder)
