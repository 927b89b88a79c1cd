"""Write the trained policy as a folder that plain transformers, or peft, loads."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from common import ranks
from common.console import code_block
from common.policy import Policy
from common.run import files


def _model_card(policy: Policy, config: dict[str, Any], figures: dict[str, Any]) -> str:
    base, script = policy.source.base, config["script"]
    header = {"library_name": "peft" if policy.save_adapter else "transformers", "tags": ["plainrl", script]}
    if not Path(base).exists():  # the hub accepts only its own ids here
        header["base_model"] = base
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# A policy trained with {script}.py",
        f"`{script}.py` trained this {'LoRA adapter' if policy.save_adapter else 'model'}, with plainrl.",
        *(["## Last evaluation", code_block(json.dumps(figures, indent=2))] if figures else []),
        "## Settings",
        code_block(json.dumps(config, indent=2)),
    ]
    return "\n\n".join(sections) + "\n"


def export(policy: Policy, folder: Path, config: dict[str, Any], figures: dict[str, Any]) -> None:
    """All ranks must call it."""
    model, state = policy.model, {}
    gathered: dict[int, torch.Tensor] = {}  # tied weights stay one tensor
    for name, weight in model.state_dict(keep_vars=True).items():
        if policy.save_adapter and not getattr(weight, "requires_grad", False):
            continue
        if id(weight) not in gathered:
            whole = ranks.whole(weight.detach().to(ranks.device()))
            gathered[id(weight)] = whole.cpu() if ranks.rank() == 0 else torch.empty(0)
        state[name] = gathered[id(weight)]
    if ranks.rank() == 0:
        draft = files.draft_of(folder)
        with files.writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            if policy.save_adapter:
                prefixed = {f"base_model.model.{name}": weight for name, weight in state.items()}
                policy.save_adapter(str(draft), state_dict=prefixed, save_embedding_layers=False)
            else:
                # transformers refuses to save some generation configs that it loads, so that file is written below.
                own, model.generation_config = model.generation_config, GenerationConfig()
                model.save_pretrained(draft, state_dict=state)
                model.generation_config = own
            generation = copy.deepcopy(model.generation_config)
            generation.eos_token_id = list(dict.fromkeys(policy.tokenizer.stop_ids)) or None
            generation._from_model_config = False  # or transformers would take the config's stop tokens again
            generation.to_json_file(draft / "generation_config.json", keys_to_pop=["compile_config"])
            policy.tokenizer.save(draft)
            (draft / "README.md").write_text(_model_card(policy, config, figures), encoding="utf-8")
            files.publish(folder)
    ranks.barrier()
