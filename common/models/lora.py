"""LoRA adapters, through peft."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from common.errors import UserError, brief, import_extra, require
from common.models.loader import Source, loading, require_loaded
from common.models.settings import ALL_LINEAR


def check(source: Source, rank: int, alpha: float | None) -> None:
    if rank or source.adapter:
        import_extra("peft", "peft", "LoRA")
    if source.adapter:
        require(source.adapter.get("peft_type") == "LORA", f"{source.name} is a peft adapter, but not a LoRA one.")
        own = source.adapter["r"]
        fix = f"Pass --lora-rank {own} to continue training it, or --lora-rank 0 to merge it and train all weights."
        require(rank in (0, own), f"{source.name} is an adapter of rank {own}. {fix}")
        own = source.adapter.get("lora_alpha")
        require(not rank or alpha in (None, own), f"{source.name} keeps its own alpha, {own}. Leave out --lora-alpha.")


def attach(model: PreTrainedModel, source: Source, rank: int, alpha: float | None, targets: Sequence[str] = ()) -> Any:
    """Change `model` in place. Returns the PeftModel that can save its adapter, or None if it has none."""
    if not rank and not source.adapter:
        return None
    import peft

    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    if source.adapter:
        with loading(f"the adapter {source.name}"):
            options: dict[str, Any] = {"is_trainable": True, "torch_device": "cpu", "revision": source.own_commit}
            adapted = peft.PeftModel.from_pretrained(model, source.name, **options).eval()
            # Only this second way of loading reports the weights that the file lacks.
            report = adapted.load_adapter(source.name, "default", **options)
        require_loaded(source, report.missing_keys)
        if rank:
            return adapted
        _untie_if_adapted(model)
        for name, weight in adapted.merge_and_unload().named_parameters():
            weight.requires_grad_(trainable.get(name, True))
        return None
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,  # type: ignore[arg-type]
        target_modules=_target_modules(model, source, targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        task_type="SEQ_2_SEQ_LM" if source.kind == "encoder-decoder" else "CAUSAL_LM",
    )
    try:
        return peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise UserError(f"peft cannot adapt {source.name}: {brief(error)} Choose other --lora-targets.") from None


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """Merged into a tied weight, an adapter on the embedding or the output layer would change the other too."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is embedding.weight and (hasattr(head, "base_layer") or hasattr(embedding, "base_layer")):
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _target_modules(model: PreTrainedModel, source: Source, targets: Sequence[str]) -> list[str] | str:
    """Whole names, so that nothing on a vision side matches."""
    vision, head = source.kind == "image-text", model.get_output_embeddings()
    text_side = {head, *(model.get_decoder() if vision else model).modules()}
    modules = {name: module for name, module in model.named_modules() if module in text_side}
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and module is not head]
    if tuple(targets) == ALL_LINEAR:
        return linear if vision else "all-linear"
    if not targets:
        return [name for name in linear if _suits_an_adapter(model, name)]
    chosen = []
    for target in targets:
        matches = [name for name in modules if f".{name}".endswith(f".{target}")]
        usual = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        require(matches, f"--lora-targets: {source.name} has no module {target}. Its linear layers are {usual}.")
        unused = [name for name in matches if _is_read_directly(model, name)]
        require(not unused, f"--lora-targets: {source.name} reads the weight of {target} past any adapter.")
        chosen += matches
    return chosen


def _is_read_directly(model: PreTrainedModel, name: str) -> bool:
    """Mamba's kernels read these layers' weights, and never call the layers."""
    parent, _, leaf = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return leaf in ("out_proj", "x_proj", "dt_proj", "conv1d") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _suits_an_adapter(model: PreTrainedModel, name: str) -> bool:
    """Adapting a router would reroute tokens, and adapting every expert makes sampling many times slower."""
    *path, leaf = name.split(".")
    routes = "router" in (*path, leaf) or leaf == "gate" and hasattr(model.get_submodule(".".join(path)), "experts")
    return not (routes or "experts" in path or _is_read_directly(model, name))


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Scale a new adapter by zero. peft's own switch flips `requires_grad`, which FSDP reads only once."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    require(not any(layer.merged for layer in layers), "Switch the policy's adapter off before `current_weights`.")
    try:
        for layer in layers:
            layer.set_scale("default", 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
