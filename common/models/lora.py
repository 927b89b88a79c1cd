"""LoRA adapters, through peft."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from common import ranks
from common.errors import import_extra, require
from common.models import loader
from common.models.loader import Source, loading
from common.models.settings import Settings


def load_adapted(source: Source, settings: Settings) -> tuple[PreTrainedModel, Callable[..., None] | None]:
    """The model with any adapter in place, and the function that saves that adapter."""
    check(source, settings.lora_rank)
    four_bit = ranks.compute_dtype(settings.precision) if settings.load_in_4bit else None
    model = loader.load(source, four_bit)
    adapted = attach(model, source, settings.lora_rank, settings.lora_alpha)
    return model, adapted.save_pretrained if adapted else None


def check(source: Source, rank: int) -> None:
    if rank or source.adapter:
        import_extra("peft", "peft", "LoRA")
    if source.adapter:
        require(source.adapter.get("peft_type") == "LORA", f"{source.name} is a peft adapter, but not a LoRA one.")
        own = source.adapter["r"]
        fix = f"Pass --lora-rank {own} to go on training it, or --lora-rank 0 to merge it and train all weights."
        require(rank in (0, own), f"{source.name} is an adapter of rank {own}. {fix}")


def attach(model: PreTrainedModel, source: Source, rank: int, alpha: float | None) -> Any:
    """Change `model` in place. Returns the PeftModel that can save its adapter, or None if it has none."""
    if not rank and not source.adapter:
        return None
    import peft

    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    if source.adapter:
        with loading(f"the adapter {source.name}"):
            adapted = peft.PeftModel.from_pretrained(model, source.name, is_trainable=True, torch_device="cpu").eval()
        if rank:
            return adapted
        for name, weight in adapted.merge_and_unload().named_parameters():
            weight.requires_grad_(trainable[name])
        return None
    head, vision = model.get_output_embeddings(), source.kind == "image-text"
    text_side = set((model.get_decoder() if vision else model).modules())
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m in text_side}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,  # type: ignore[arg-type]
        target_modules=[name for name, layer in layers.items() if layer is not head] if vision else "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="SEQ_2_SEQ_LM" if source.kind == "encoder-decoder" else "CAUSAL_LM",
    )
    return peft.get_peft_model(model, config).eval()


def _mergeable(model: PreTrainedModel) -> list[Any]:
    """The plain adapters of the model's layers. Outside those a weight may be tied, and a 4-bit one cannot change."""
    adapted = [layer for layer in loader.decoder_layers(model).modules() if hasattr(layer, "lora_A")]
    return [x for x in adapted if type(x).__name__ == "Linear" and not (x.lora_variant or x.disable_adapters)]


def mergeable_bytes(model: PreTrainedModel) -> int:
    return sum(layer.base_layer.weight.nbytes for layer in _mergeable(model))


@contextmanager
def merged(twin: PreTrainedModel) -> Iterator[None]:
    """Add the adapter to copies of the borrowed weights under it. Whoever lent those must replace them afterwards."""
    layers = _mergeable(twin)
    try:
        for layer in layers:
            for weight in layer.base_layer.parameters():
                weight.data = weight.data.clone()
            layer.merge()
        yield
    finally:
        for layer in layers:
            layer.merged_adapters.clear()


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Scale a new adapter by zero. peft's own switch flips `requires_grad`, which FSDP reads only once."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    require(not any(layer.merged for layer in layers), "Switch the sampler's adapter off before `current_weights`.")
    try:
        for layer in layers:
            layer.set_scale("default", 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
