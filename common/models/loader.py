"""Load a model with float32 weights and no dropout, and find its parts."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.utils import find_adapter_config_file

from common import ranks
from common.console import say
from common.errors import UserError, import_extra, require
from common.models import commits, manifest

Kind = Literal["causal", "encoder-decoder", "image-text"]
LOADERS = {
    "causal": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "image-text": "AutoModelForImageTextToText",
}
UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # their kernels are for inference


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the many ways in which a download or a folder can be wrong into one message."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{what} comes with code of its own. If you trust it, pass --trust-remote-code.") from None
        cause = " ".join(str(error).split())[:500]  # the cause is often on a later line
        raise UserError(f"Cannot load {what}: {cause} Check the folder or the hub id.") from None


class Source:
    """A hub id or folder, and all that can be known of it before its weights are loaded."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        require(Path(name).is_dir() or not name.startswith((".", "/")), f"The model folder {name} does not exist.")
        with loading(f"the model {name}"):
            self.own_commit = commits.resolve(name)  # None for a folder
            found = find_adapter_config_file(name, revision=self.own_commit)
            self.adapter = json.loads(Path(found).read_text()) if found else None
            self.exported = manifest.read(Path(found).parent) if found else {}  # what an adapter of ours records
            self.base = self.adapter["base_model_name_or_path"] if self.adapter else name
        what = f"the base model {self.base}, which adapter_config.json of {name} names" if self.adapter else ""
        is_hub_id = isinstance(self.base, str) and not self.base.startswith((".", "/")) and self.base.count("/") < 2
        fix = "Put it back, or correct base_model_name_or_path in that file."
        require(not what or is_hub_id or Path(str(self.base)).is_dir(), f"Cannot load {what}: it is missing. {fix}")
        with loading(what or f"the model {name}"):
            self.commit = commits.resolve(self.base, (self.adapter or {}).get("revision"))  # of the base model
            self.config = AutoConfig.from_pretrained(
                self.base, revision=self.commit, trust_remote_code=trust_remote_code
            )
            self.config_file = PreTrainedConfig.get_config_dict(self.base, revision=self.commit)[0]  # as it is written
        self.kind: Kind = "causal"
        if self.config.is_encoder_decoder:
            self.kind = "encoder-decoder"
        elif self.config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            self.kind = "image-text"
        self.text_config = self.config if self.kind == "encoder-decoder" else self.config.get_text_config()
        self.quantisation = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")

    @property
    def places(self) -> dict[str, str | None]:
        """The model, and then an adapter's base model, each with its commit."""
        return {self.name: self.own_commit, self.base: self.commit}

    @property
    def quantised(self) -> bool:
        """Whether only an adapter can train. gpt-oss is published in MXFP4 alone, so that is trained unpacked."""
        return hasattr(self.config, "quantization_config") and self.quantisation != "mxfp4"

    @property
    def has_experts(self) -> bool:
        names = ("num_experts", "num_local_experts", "n_routed_experts")
        return any(getattr(self.text_config, name, None) for name in names)

    @property
    def context(self) -> int:
        """The most tokens that the model has positions for."""
        names = ("max_position_embeddings", "max_seq_len")
        limits = [getattr(self.text_config, name, None) for name in names]
        limit = next((limit for limit in limits if limit and limit > 0), 2**31)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn":  # the config may still give the length from before the scaling
            return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit)))
        return limit


def load_beside(source: Source, kind: Any, **options: Any) -> Any:
    """The model's tokenizer or processor. An adapter's folder may have its own."""
    options["trust_remote_code"] = source.trust_remote_code
    if source.adapter:
        with suppress(OSError, ValueError):
            return kind.from_pretrained(source.name, revision=source.own_commit, **options)
    with loading(f"the tokenizer or processor of {source.name}"):
        return kind.from_pretrained(source.base, revision=source.commit, **options)


def require_loaded(source: Source, missing: Collection[str]) -> None:
    names = ", ".join(sorted(missing)[:3]) + (", ..." if len(missing) > 3 else "")
    fix = "If its weights' names have a wrapper's prefix, such as _orig_mod., save them without it."
    require(not missing, f"{source.name} lacks {len(missing)} of its weights, which would be random: {names} {fix}")


def from_pretrained(source: Source, kind: Any = None, **options: Any) -> Any:
    """`kind` is the class to load with, if it is not the one that transformers would choose."""
    options |= {"dtype": torch.float32, "trust_remote_code": source.trust_remote_code, "output_loading_info": True}
    options["revision"] = source.commit
    options["use_kernels"] = False  # the hub's kernels would be chosen for inference, and for the device at loading
    if getattr(source.text_config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no cap
    if source.quantisation in UNPACKED:
        options["quantization_config"] = getattr(transformers, UNPACKED[source.quantisation])(dequantize=True)
    # An export records this name as its adapter's base, where a relative path would soon be wrong.
    base = str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base
    with loading(f"the model {source.name}"):
        model, report = (kind or getattr(transformers, LOADERS[source.kind])).from_pretrained(base, **options)
    require_loaded(source, report["missing_keys"])
    return model


def load(source: Source, four_bit: torch.dtype | None = None) -> PreTrainedModel:
    """The base model, without any adapter. `four_bit` quantises its linear layers and is their compute type."""
    options: dict[str, Any] = {}
    if four_bit:
        import_extra("bitsandbytes", "bitsandbytes", "--load-in-4bit")
        if source.has_experts:
            fix = "The run needs less memory without it."
            say(f"Warning: --load-in-4bit cannot quantise the experts of {source.name}, which load in float32. {fix}")
        options["device_map"] = {"": ranks.device()}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=four_bit
        )
    return prepare(from_pretrained(source, **options), source)


def prepare(model: PreTrainedModel, source: Source) -> PreTrainedModel:
    if source.quantisation in UNPACKED:
        model.float()  # it may unpack to bfloat16, whatever was asked for
        model._weight_conversions = None  # or transformers 5.17 would undo the unpacking when it saves
    if source.kind == "image-text":
        # The vision side stays frozen, so ranks agree on the gradients whether or not their rows have images.
        model.requires_grad_(False)
        for weight in (*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()):
            weight.requires_grad_(weight.is_floating_point())
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks the weights, and they lose the gradient
    # From Hopper on, torch prefers cuDNN's attention, which plans again for each shape. Most batches have a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return model.eval()


def is_quantised(weight: Tensor) -> bool:
    """bitsandbytes may pack its codes into a floating type."""
    return weight.element_size() == 1 or not weight.is_floating_point() or hasattr(weight, "quant_state")


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """The stack of layers that writes the completion."""
    decoder = model.get_decoder()
    stacks = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    stacks = stacks or [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def blocks(root: nn.Module, layers: nn.ModuleList) -> list[nn.Module]:
    """Every module under `root` that is of the same kind as one of `layers`."""
    kinds = {type(layer) for layer in layers}
    return [module for module in root.modules() if type(module) in kinds]


def sample(weight: Tensor) -> bytes:
    return weight.detach().flatten()[:: weight.numel() // 61 + 1].float().cpu().numpy().tobytes()


def fingerprint(model: nn.Module, new_adapter: bool) -> str:
    """Identifies a set of weights by a sample of each tensor, wherever the files have moved."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if new_adapter and "lora_" in name:
            continue  # random, and no part of the model that the user named
        digest.update(sample(weight))
    return digest.hexdigest()[:16]


def check_base(source: Source, found: str, four_bit: bool) -> None:
    """An adapter of ours needs the weights that it was trained on. Quantised ones have another fingerprint."""
    if source.exported.get("load_in_4bit") and not four_bit:
        flags = f"--load-in-4bit --lora-rank {(source.adapter or {}).get('r')}"
        fix = f"Pass {flags}. With --steps 0 --merge-lora, that exports a whole model, which needs neither."
        raise UserError(f"The adapter {source.name} was trained on its base model in 4 bits. {fix}")
    cause = f"The adapter {source.name} was trained on other weights than {source.base} has now."
    fix = "Put them back, or correct base_model_name_or_path in its adapter_config.json."
    if source.exported.get("load_in_4bit") == four_bit:
        require(source.exported.get("base_fingerprint") == found, f"{cause} {fix}")


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(scores / cap) if cap else scores


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output layer's result, according to its config."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LogitTransform":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        scale *= getattr(config, "lm_head_multiplier", None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        return soft_cap(logits.float() if self.scale == 1 else logits.float() * self.scale, self.cap)
