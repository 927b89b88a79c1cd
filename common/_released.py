"""The import paths of release 0.1.0, which keep working. Nothing else in the project uses them."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# `common.NAME` is the very same module as `common.PACKAGE.NAME`.
MOVED_MODULES = {
    "chat": "environment tokenizer user_code",
    "data": "answers builtin_tasks columns groups readers",
    "kernels": "attention logprobs",
    "kernels.cpu": "heap linear native panels pointwise",
    "models": "lora packing padded planning",
    "rewards": "builtin_rewards reward_model",
    "run": "checkpoints cli export files logs metrics",
    "sampling": "decoding probe sampler",
}
# (where the names were, where they are): the names.
MOVED_NAMES = {
    ("data", "data.prompts"): (
        "CHUNK_ROWS MAX_CHARS_PER_TOKEN Order PromptFormat Tally fingerprint held_out_sources load_prompts located"
    ),
    ("kernels", "kernels.triton.logprobs"): "BLOCK gradient_kernel stats_kernel tile_gradient tile_stats",
    ("models", "models.loader"): "Kind LOADERS LogitTransform Source decoder_layers fingerprint load loading",
    ("rewards", "rewards.scoring"): "EXTRA_INPUTS Reward Rewards STANDARD_INPUTS",
    ("run", "run.lifecycle"): "FIXED_FLAGS OWN_FILES Run",
    ("sampling", "sampling.draws"): "draw random_numbers",
}


def _forward(module: ModuleType, home: str, name: str) -> None:
    """Make reading or patching `module.name` do so in `home`, which is not imported until then."""

    def read(_: ModuleType) -> Any:
        return getattr(import_module(home), name)

    def write(_: ModuleType, value: Any) -> None:
        setattr(import_module(home), name, value)

    def delete(_: ModuleType) -> None:
        delattr(import_module(home), name)

    if type(module) is ModuleType:  # a property needs a class
        module.__class__ = type("module", (ModuleType,), {})
    setattr(type(module), name, property(read, write, delete))
    if home in sys.modules:
        vars(module)[name] = read(module)  # for `import *` and `dir`


def install() -> None:
    for package, names in MOVED_MODULES.items():
        for name in names.split():
            module = sys.modules[f"common.{name}"] = import_module(f"common.{package}.{name}")
            setattr(sys.modules["common"], name, module)
    for (old, new), names in MOVED_NAMES.items():
        for name in names.split():
            _forward(import_module(f"common.{old}"), f"common.{new}", name)
