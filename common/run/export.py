"""Export the policy as a copy of the starting model's folder with new weights, so it loads wherever that model does.

transformers would write the config and the tokenizer in its newest format, which older versions misread.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from common import ranks
from common.console import say
from common.errors import require
from common.models import loader, lora, manifest
from common.models.loader import Source
from common.policy import Policy
from common.run import files, start_files

# The settings of generation_config.json that cannot change a greedy completion. Training ignored the others.
GENERATION = {"bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "max_length"}
GENERATION |= {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "cache_implementation"}
# These get neutral values. If they were removed, an adapter would get its base model's values.
NEUTRAL = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "num_beams": 1}


def _has_same_tokenizer(policy: Policy, folder: Path) -> bool:
    """False if a fork changed the tokenizer, or if the tokenizer needs a file that was not copied."""
    with suppress(Exception):
        copied = AutoTokenizer.from_pretrained(folder, trust_remote_code=policy.source.trust_remote_code)
        pair = [(x.get_vocab(), x.chat_template, x.special_tokens_map) for x in (copied, policy.tokenizer.inner)]
        return pair[0] == pair[1]
    return False


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _apply_changes(stored: dict[str, Any], loaded: dict[str, Any], trained: dict[str, Any], dtype: str) -> None:
    """Change a config file's values only where the trained model's config differs from the one that was loaded."""
    for name in ("quantization_config", "transformers_weights"):
        stored.pop(name, None)
    stored |= dict.fromkeys(stored.keys() & {"dtype", "torch_dtype"}, dtype)
    for name, value in trained.items():
        if isinstance(value, dict) and "model_type" in value:  # a sub-config; an older file may not nest it
            _apply_changes(stored.get(name) or stored, loaded.get(name, {}), value, dtype)
        elif value != loaded.get(name) and name not in ("dtype", "quantization_config", "transformers_weights"):
            stored[name] = value


def _write_generation_config(policy: Policy, path: Path) -> None:
    """Make a greedy `generate` choose the tokens that the run's evaluation chose.

    The --stop strings are left out, because `generate` would then fail unless it is given a tokenizer.
    """
    shipped = json.loads(path.read_bytes()) if path.exists() else policy.model.generation_config.to_diff_dict()
    settings = {name: NEUTRAL.get(name, x) for name, x in shipped.items() if name in GENERATION or name in NEUTRAL}
    settings["eos_token_id"] = list(dict.fromkeys(policy.tokenizer.stop_ids))
    if policy.tokenizer.placeholder_ids:
        settings["suppress_tokens"] = policy.tokenizer.placeholder_ids
    _write_json(path, settings)


def sample_weights(weights: Sequence[Tensor]) -> Tensor:
    """A strided sample of about a million weight values, always from the same positions."""
    stride = sum(weight.numel() for weight in weights) // 2**20
    if stride % 2 == 0:
        stride += 1  # most widths are even, so an even stride would skip whole columns
    local = (weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights)
    return torch.cat([x.detach().flatten()[::stride].cpu().double() for x in local])


def _warn_of_rounding(before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
    """Warn if rounding loses much of the update. The kept share is the rounded update projected on the true one."""
    update, rounded = after - before, after.to(dtype).double() - before.to(dtype).double()
    lost = 1 - rounded @ update / (update @ update)
    if lost > 0.1:
        fix = "To keep all of it, export again with --resume --export-dtype float32."
        say(f"Warning: rounding the export to {dtype} loses about {lost:.0%} of what training changed. {fix}")


def _gathered(policy: Policy, dtype: torch.dtype) -> dict[str, Tensor]:
    """Gather the state dict on rank 0. With LoRA, it contains only the adapter."""
    state, gathered = {}, {}  # tied weights stay one tensor
    for name, weight in policy.model.state_dict(keep_vars=True).items():
        if policy.save_adapter and not getattr(weight, "requires_grad", False):
            continue
        if id(weight) not in gathered:
            whole = ranks.whole(weight.detach().to(ranks.device()))
            whole = whole.to(dtype) if whole.is_floating_point() else whole
            gathered[id(weight)] = whole.cpu() if ranks.rank() == 0 else torch.empty(0)
        state[name] = gathered[id(weight)]
    return state


def _save_whole(model: Any, state: dict[str, Tensor] | None, folder: Path) -> None:
    # transformers refuses to save some generation configs that it loads, so it gets an empty one.
    own, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder, state_dict=state)
    model.generation_config = own
    (folder / "generation_config.json").unlink(missing_ok=True)
    _require_all_weights(model, folder)


def _require_all_weights(model: Any, folder: Path) -> None:
    """transformers may rename, split or join weights as it saves them, so this counts their values."""
    saved = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            saved += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    rebuilt = model._keys_to_ignore_on_save or ()  # such as sinusoidal positions
    expected = sum(weight.numel() for name, weight in model.named_parameters() if name not in rebuilt)
    cause = f"transformers {transformers.__version__} saved only {saved:,} of the model's {expected:,} weights"
    require(saved >= expected, f"The export would be incomplete: {cause}. Try another version of transformers.")


def _save_adapter(policy: Policy, state: dict[str, Tensor], folder: Path) -> None:
    assert policy.save_adapter
    prefixed = {f"base_model.model.{name}": weight for name, weight in state.items()}
    policy.save_adapter(str(folder), state_dict=prefixed, save_embedding_layers=False)
    path = folder / "adapter_config.json"
    _write_json(path, json.loads(path.read_bytes()) | {"revision": policy.source.commit})  # of its base model


def check_merge(model: str, trust_remote_code: bool, lora_rank: int) -> None:
    source = Source(model, trust_remote_code)
    require(lora_rank or source.adapter, "--merge-lora needs --lora-rank, or an adapter as --model.")
    require(not source.quantised, f"--merge-lora cannot add to {source.base}, which is quantised.")


def _copy_4bit_weights(policy: Policy, model: Any) -> None:
    """The adapter was trained on the quantised weights, so it must be added to their values."""
    from bitsandbytes.functional import dequantize_4bit

    for name, weight in policy.model.named_parameters():
        if getattr(weight, "quant_state", None):
            layer = model.get_submodule(name.removesuffix(".weight").removesuffix(".base_layer"))
            values = dequantize_4bit(weight.data, weight.quant_state)  # type: ignore[attr-defined]
            layer.weight.data.copy_(values.T if isinstance(layer, Conv1D) else values)


def _merged(policy: Policy, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """Merge the adapter into a freshly loaded base model. The one in memory may be rounded, 4-bit or sharded."""
    with tempfile.TemporaryDirectory() as adapter, torch.random.fork_rng(devices=[]):
        _save_adapter(policy, state, Path(adapter))
        source = Source(adapter, policy.source.trust_remote_code)
        model = loader.load(source)
        if policy.settings.load_in_4bit:
            _copy_4bit_weights(policy, model)
        else:
            same = loader.fingerprint(model, new_adapter=False) == policy.base_fingerprint
            require(same, f"The starting model {source.base} has changed during the run. Put it back.")
        weights = list(model.parameters())
        before = sample_weights(weights)
        lora.attach(model, source, rank=0, alpha=None)
    _warn_of_rounding(before, sample_weights(weights), dtype)
    return model.to(dtype)


def _set_aside(folder: Path) -> None:
    """Keep an earlier export under another name, if it may hold the user's work."""
    if folder.exists() and manifest.foreign_files(folder):
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.earlier-{n}")).exists())
        folder.rename(aside)
        say(f"{folder} may have files of yours, so it is kept as {aside}.")


def export(
    policy: Policy,
    folder: Path,
    card: str = "",
    dtype: str = "float32",
    merge_lora: bool = False,
    start_sample: Tensor | None = None,
    step: int = 0,
) -> None:
    """All ranks must call it, and all raise if it fails. `start_sample` is taken before training."""
    merging, torch_dtype = merge_lora and policy.save_adapter is not None, getattr(torch, dtype)
    is_adapter = policy.save_adapter is not None and not merging
    state = _gathered(policy, torch.float32 if merging else torch_dtype)
    # transformers and peft would ask the hub about files that the cache has, and wait if it does not answer.
    with files.failing_together(folder) as draft, patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        if ranks.rank() != 0:
            return
        shutil.rmtree(draft, ignore_errors=True)
        start_files.folder_of(policy.source)  # if it has moved, say so before a merge loads it
        model = _merged(policy, state, torch_dtype) if merging else policy.model
        if is_adapter:
            _save_adapter(policy, state, draft)
        else:
            _save_whole(model, None if merging else state, draft)
            start_files.add_unused_tensors(model, policy.source, draft)
        if start_sample is not None and not policy.save_adapter:
            _warn_of_rounding(start_sample, sample_weights([*model.parameters()]), torch_dtype)
        start_files.copy(policy, draft)
        if is_adapter:
            (draft / "config.json").unlink()  # or transformers would look here for the base's weights
        else:
            stored = json.loads((draft / "config.json").read_bytes())
            _apply_changes(stored, policy.source.config.to_dict(), model.config.to_dict(), dtype)
            _write_json(draft / "config.json", stored)
        if not _has_same_tokenizer(policy, draft):
            policy.tokenizer.inner.save_pretrained(draft)
            if template := policy.tokenizer.processor_template:  # which the tokenizer's own may have replaced
                (draft / "chat_template.jinja").write_text(template, encoding="utf-8")
        _write_generation_config(policy, draft / "generation_config.json")
        start_files.remove_paths(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        base = {"base_fingerprint": policy.base_fingerprint, "load_in_4bit": policy.settings.load_in_4bit}
        manifest.write(draft, {"step": step} | base)
        _set_aside(folder)
        files.publish(folder)
