"""Write the trained policy as a folder that plain transformers, or peft, loads."""

import copy
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from common import ranks
from common.console import code_block
from common.errors import require
from common.models import loader, lora
from common.models.loader import Source
from common.policy import Policy
from common.run import files


def _model_card(policy: Policy, is_adapter: bool, config: dict[str, Any], figures: dict[str, Any]) -> str:
    base, script = policy.source.base, config["script"]
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["plainrl", script]}
    if not Path(base).exists():  # the hub accepts only its own ids here
        header["base_model"] = base
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# A policy trained with {script}.py",
        f"`{script}.py` trained this {'LoRA adapter' if is_adapter else 'model'}, with plainrl.",
        *(["## Last evaluation", code_block(json.dumps(figures, indent=2))] if figures else []),
        "## Settings",
        code_block(json.dumps(config, indent=2)),
    ]
    return "\n\n".join(sections) + "\n"


def _gathered(policy: Policy, dtype: torch.dtype) -> dict[str, Tensor]:
    """On rank 0, the whole state, or an adapter's alone."""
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


def _save_whole(model: Any, state: dict[str, Tensor] | None, folder: Path, dtype: str) -> None:
    # transformers refuses to save some generation configs that it loads, so that file is written apart.
    own, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder, state_dict=state)
    model.generation_config = own
    path = folder / "config.json"  # which has the type that the model trains in
    path.write_text(
        re.sub(r'"dtype": "\w+"', f'"dtype": "{dtype}"', path.read_text(encoding="utf-8")), encoding="utf-8"
    )


def _save_adapter(policy: Policy, state: dict[str, Tensor], folder: Path) -> None:
    assert policy.save_adapter
    prefixed = {f"base_model.model.{name}": weight for name, weight in state.items()}
    policy.save_adapter(str(folder), state_dict=prefixed, save_embedding_layers=False)


def check_merge(source: Source, lora_rank: int) -> None:
    require(lora_rank or source.adapter, "--merge-lora needs --lora-rank, or an adapter as --model.")
    require(not source.quantised, f"--merge-lora cannot add to {source.base}, which is quantised.")


def _merged(policy: Policy, state: dict[str, Tensor]) -> Any:
    """Onto the weights as they are stored, since those in memory may be rounded, in 4 bits or in shards."""
    with tempfile.TemporaryDirectory() as adapter, torch.random.fork_rng(devices=[]):
        _save_adapter(policy, state, Path(adapter))
        source = Source(adapter, policy.source.trust_remote_code)
        model = loader.load(source)
        lora.attach(model, source, rank=0, alpha=None)
    return model


def export(
    policy: Policy,
    folder: Path,
    config: dict[str, Any],
    figures: dict[str, Any],
    dtype: str = "float32",
    merge_lora: bool = False,
) -> None:
    """All ranks must call it."""
    merging = merge_lora and policy.save_adapter is not None
    state = _gathered(policy, torch.float32 if merging else getattr(torch, dtype))
    if ranks.rank() == 0:
        draft, is_adapter = files.draft_of(folder), bool(policy.save_adapter) and not merging
        with files.writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            if is_adapter:
                _save_adapter(policy, state, draft)
            elif merging:
                _save_whole(_merged(policy, state).to(getattr(torch, dtype)), None, draft, dtype)
            else:
                _save_whole(policy.model, state, draft, dtype)
            generation = copy.deepcopy(policy.model.generation_config)
            generation.eos_token_id = list(dict.fromkeys(policy.tokenizer.stop_ids)) or None
            generation._from_model_config = False  # or transformers would take the config's stop tokens again
            generation.to_json_file(draft / "generation_config.json", keys_to_pop=["compile_config"])
            policy.tokenizer.save(draft)
            (draft / "README.md").write_text(_model_card(policy, is_adapter, config, figures), encoding="utf-8")
            files.publish(folder)
    ranks.barrier()
