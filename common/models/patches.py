"""Every change that plainrl makes to a stock model, and why. LoRA's layers are peft's doing, in lora.py.

No change here renames a trainable weight, so checkpoints and exports do not depend on them.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 (it defines the second of GROUPED_PRODUCTS)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.pytorch_utils import Conv1D

from common import ranks
from common.fast import attention
from common.fast.cpu import linear, native, pointwise
from common.kernels.trial import Kernels
from common.models.settings import Settings

# The products of a mixture of experts. They run in the type of their weights, whatever autocast says.
GROUPED_PRODUCTS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
# The norms that sampling fuses on CUDA: the name of each one's epsilon, and what it adds to its weight.
NORMS = {LlamaRMSNorm: ("variance_epsilon", 0), Olmo2RMSNorm: ("variance_epsilon", 0), Gemma2RMSNorm: ("eps", 1)}


def trunk(model: PreTrainedModel) -> Any:
    """From ids to hidden states, without the output layer or any vision side."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def after_loading(model: PreTrainedModel) -> None:
    avoid_cudnn_attention()
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Or bitsandbytes repacks the weights into a form that has no gradient.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    if model.config.model_type == "idefics3":
        tower = model.base_model.vision_model
        tower.forward = partial(_once_per_image, tower)


def untie_if_adapted(model: PreTrainedModel) -> None:
    """Merged into a tied weight, an adapter on the embedding or the output layer would change the other too."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is embedding.weight and (hasattr(head, "base_layer") or hasattr(embedding, "base_layer")):
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def pin_experts(twin: PreTrainedModel) -> None:
    """Left to choose while a graph is captured before Hopper, transformers copies the experts for every token."""
    if twin.config._experts_implementation == "auto":
        twin.set_experts_implementation("grouped_mm")


def avoid_cudnn_attention() -> None:
    """From Hopper on, torch prefers cuDNN, which plans anew for each shape. Nearly every pass here has a new one."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def _once_per_image(tower: nn.Module, pixel_values: Tensor, patch_attention_mask: Tensor, **options: Any) -> Any:
    """A group's rows all hold the same image, and SmolVLM's tower costs more than its language model."""
    distinct: list[int] = []
    places = []
    for i in range(len(pixel_values)):
        same = (j for j in distinct if all(torch.equal(x[i], x[j]) for x in (patch_attention_mask, pixel_values)))
        first = next(same, i)
        if first == i:
            distinct.append(i)
        places.append(distinct.index(first))
    output = type(tower).forward(tower, pixel_values[distinct], patch_attention_mask[distinct], **options)
    output.last_hidden_state = output.last_hidden_state[places]
    return output


def install(model: PreTrainedModel) -> None:
    """Hand attention to the `layout=` argument of the forward pass, so that sequences can share their prefixes."""
    AttentionInterface.register("plainrl", attention.through_layout)
    trunk(model).set_attn_implementation("plainrl")


@contextmanager
def narrowed_window(model: PreTrainedModel, width: int) -> Iterator[None]:
    """For the start-up trial, whose few tokens would not reach the end of the real sliding window."""
    config = trunk(model).config
    own = config.sliding_window
    holders = [x for x in (config, *trunk(model).modules()) if getattr(x, "sliding_window", None) == own]
    try:
        for holder in holders:
            holder.sliding_window = width
        yield
    finally:
        for holder in holders:
            holder.sliding_window = own


def speed_up(model: PreTrainedModel, layers: nn.Module, settings: Settings, frozen: bool) -> None:
    """The changes below, as far as they suit the device and the settings."""
    dtype = ranks.compute_dtype(settings.precision)
    if dtype != torch.float32:
        extend_autocast(model, dtype)
    if settings.fast_path and ranks.platform() == "cpu":
        reroute(model)
        if not settings.compile:  # the compiler fuses these itself, and would compile each layer anew
            fuse(model)
    if frozen or settings.lora_rank:
        shrink_matrices(model, layers, dtype)
    if frozen:
        halve_weights(layers)


@cache
def _autocast_grouped_products(device_type: str) -> None:
    for name in GROUPED_PRODUCTS:
        torch.library.register_autocast(name, device_type, torch.bfloat16)


def _cast_input(dtype: torch.dtype, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].to(dtype)


def extend_autocast(model: nn.Module, dtype: torch.dtype) -> None:
    """Autocast reaches neither experts nor 4-bit layers, whose results would stay float32."""
    _autocast_grouped_products(ranks.device().type)
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":  # it answers in the type of its input
            module.register_forward_pre_hook(partial(_cast_input, dtype))


def reroute(model: nn.Module) -> None:
    """On an x86 CPU, our float32 products are up to twice as fast as torch's default ones."""
    linear.register_for_compiling()
    faster: dict[type, type] = {nn.Linear: linear.FastLinear, Conv1D: linear.FastConv1D}
    for module in model.modules():
        if linear.ENABLED and type(module) in faster:
            module.__class__ = faster[type(module)]


def _code(function: Any) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, [x for x in code.co_consts if x != function.__doc__])


def _same_code(module: nn.Module, original: type[nn.Module]) -> bool:
    return _code(type(module).forward) == _code(original.forward) and "forward" not in vars(module)


def _is_gated_mlp(module: nn.Module) -> bool:
    return _same_code(module, LlamaMLP) and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def fuse(model: nn.Module) -> None:
    """After `reroute`, run Llama's norm and gated MLP in C, which keeps a third less for the backward pass.

    transformers copies these two modules into many models. Only those whose code is the very same are touched.
    """
    for module in model.modules() if native.library() else ():
        if _same_code(module, LlamaRMSNorm):
            module.forward = partial(pointwise.norm_forward, module)
        elif _is_gated_mlp(module):
            module.forward = partial(pointwise.mlp_forward, module)


def fuse_for_sampling(twin: PreTrainedModel, kernels: Kernels) -> None:
    """On CUDA, a norm, the rotary embedding and the gate become one launch each, where the code is one that we know."""
    if ranks.platform() == "cpu":
        fuse(twin)  # which `speed_up` leaves out under --compile
        return
    for module in twin.modules():
        for original, (epsilon, offset) in NORMS.items():
            if _same_code(module, original):
                module.forward = partial(_fused_norm, kernels, module, getattr(module, epsilon), offset)
        if _is_gated_mlp(module):
            module.forward = partial(_fused_mlp, kernels, module)
    base, rotary = trunk(twin), ("apply_rotary_pos_emb", "rotate_half")
    file = inspect.getmodule(type(base))
    base.warn_if_padding_and_no_attention_mask = lambda *_: None  # GPT-2's advice, for which it reads the device
    if all(_code(getattr(file, name, None)) == _code(getattr(modeling_llama, name)) for name in rotary):
        base.forward = partial(_with_fused_rotary, kernels, base)


def _fused_norm(kernels: Kernels, norm: Any, epsilon: float, offset: float, x: Tensor) -> Tensor:
    stock = partial(type(norm).forward, norm, x)
    if x.shape[-1:] != norm.weight.shape or x.dtype != norm.weight.dtype:
        return stock()
    return kernels.call("pointwise.rms_norm", lambda *_: stock(), x, norm.weight, epsilon, offset)


def _fused_mlp(kernels: Kernels, mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(kernels.call("pointwise.gate", lambda a, b: F.silu(a) * b, mlp.gate_proj(x), mlp.up_proj(x)))


def _fused_rotary(kernels: Kernels, stock: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if len(inputs) == 4 and not options:
        q, k, cos, _ = inputs
        if q.dtype == k.dtype == cos.dtype and q[:, 0].shape == k[:, 0].shape == cos.shape:
            return kernels.call("pointwise.rotary", stock, *inputs)
    return stock(*inputs, **options)


def _with_fused_rotary(kernels: Kernels, base: nn.Module, *inputs: Any, **options: Any) -> Any:
    """The rotation is a function of the model's file, which the policy shares. So it is replaced for one pass."""
    file: Any = inspect.getmodule(type(base))
    stock = file.apply_rotary_pos_emb
    try:
        file.apply_rotary_pos_emb = partial(_fused_rotary, kernels, stock)
        return type(base).forward(base, *inputs, **options)
    finally:
        file.apply_rotary_pos_emb = stock


def shrink_matrices(model: PreTrainedModel, layers: nn.Module, dtype: torch.dtype) -> None:
    """Embeddings and norms stay float32, so that a reference computes exactly as the policy that it was."""
    shrink_frozen(layers, dtype)
    head = model.get_output_embeddings()
    if type(head) in (nn.Linear, linear.FastLinear) and head.weight is not model.get_input_embeddings().weight:
        shrink_frozen(head, dtype)


def shrink_frozen(layers: nn.Module, dtype: torch.dtype) -> None:
    """Store frozen matrices in the compute type, to which every pass would round them anyway."""
    for module in layers.modules():
        plain = type(module) in (nn.Linear, linear.FastLinear)
        for weight in module.parameters(recurse=False):
            experts = weight.ndim == 3 and hasattr(module, "num_experts")
            if (plain or experts) and not weight.requires_grad:
                weight.data = weight.data.to(dtype)


def halve_weights(frozen: nn.Module) -> None:
    """Store matrices in bfloat16 wherever that changes no value, as with a checkpoint that was published in it."""
    for layer in frozen.modules():
        if type(layer) is linear.FastLinear and layer.weight.dtype == torch.float32 and not layer.weight.is_meta:
            half = layer.weight.bfloat16()
            if torch.equal(half.float(), layer.weight):
                del layer.weight
                layer.__class__ = linear.HalvedLinear
                layer.stored = nn.Parameter(half, requires_grad=False)


def wrap_blocks(blocks: Iterable[nn.Module], compiled: bool, checkpointed: bool) -> None:
    """Compile the layers, or compute them again in the backward pass. A wrapping module would rename their weights."""
    for block in blocks:
        forward: Any = type(block).forward
        if compiled:
            forward = torch.compile(forward, dynamic=True)
        if checkpointed:
            # transformers' own switch works only in training mode, which would bring dropout back.
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        if compiled or checkpointed:
            block.forward = partial(forward, block)
