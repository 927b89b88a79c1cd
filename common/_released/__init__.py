"""The import paths and helpers of release 0.1.0, which keep working. Nothing else in the project uses them."""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, make_dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor

from common.console import say
from common.data.answers import matches_only_as_text
from common.episodes import Episode
from common.errors import require
from common.flags import AtMostOne, GroupSize, NonNegative, Positive, Probability, Seed, check_ranges
from common.run import cli, values
from common.run.flags import OnlineFlags, check_sharding
from common.run.lifecycle import Origin, Run
from common.run.metrics import Meter

T = TypeVar("T")

# `common.NAME` is the very same module as `common.PACKAGE.NAME`.
MOVED_MODULES = {
    "chat": "environment tokenizer user_code",
    "data": "answers builtin_tasks columns groups readers",
    "kernels": "attention logprobs",
    "kernels.cpu": "heap linear native panels pointwise",
    "models": "lora packing padded planning",
    "rewards": "builtin_rewards reward_model",
    "run": "checkpoints cli export files logs metrics",
    "sampling": "probe sampler",
    "_released": "decoding",
}
# (where the names were, where they are): the names.
MOVED_NAMES = {
    ("data", "data.prompts"): (
        "CHUNK_ROWS MAX_CHARS_PER_TOKEN Order PromptFormat Tally fingerprint held_out_sources load_prompts"
    ),
    ("data", "errors"): "located",
    ("data.answers", "_released"): "is_doubtful",
    ("data.answers", "data.arithmetic"): "MAX_EXPRESSION_CHARS arithmetic",
    ("data.columns", "chat.messages"): "as_content as_messages from_json",
    ("kernels.attention", "models.patches"): "install",
    ("kernels.cpu.linear", "models.patches"): "halve_weights reroute",
    ("kernels.cpu.pointwise", "models.patches"): "fuse",
    ("models.padded", "sampling.padded_decoding"): "CACHE_NAMES PaddedDecoder",
    ("models.planning", "_released"): "Growth",
    ("policy", "sampling.paths"): "DEFAULT_ROOM READING_ROOM",
    ("run", "_released"): "FIXED_FLAGS",
    ("run.cli", "_released"): "AT_MOST_ONE POSITIVE check_flags with_flags",
    ("kernels", "kernels.triton.logprobs"): "BLOCK gradient_kernel stats_kernel tile_gradient tile_stats",
    ("models", "models.loader"): "Kind LOADERS LogitTransform Source decoder_layers fingerprint load loading",
    ("rewards", "rewards.scoring"): "EXTRA_INPUTS Reward Rewards STANDARD_INPUTS",
    ("run", "run.lifecycle"): "OWN_FILES Run",
    ("sampling.probe", "sampling.sparse_probe"): "block_sparse_problem",
    ("sampling", "sampling.draws"): "draw random_numbers",
}

is_doubtful = matches_only_as_text
Growth = Callable[[int, int], int]

# A released script's flags carry no ranges, so those of its loop are checked by name.
NON_NEGATIVE = {"steps", "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "top_k", "seed"}
POSITIVE = {"prompts_per_step", "group_size", "epochs", "minibatches", "max_new_tokens", "sample_rows", "shard_size"}
POSITIVE |= {"temperature", "top_p"}
AT_MOST_ONE = {"top_p"}
FIXED_FLAGS = ("lora_rank", "lora_alpha", "load_in_4bit", "reference", "teacher", "seed")


def check_flags(flags: dict[str, Any]) -> None:
    ranges: list[Any] = [(NON_NEGATIVE, NonNegative), (POSITIVE, Positive), (AT_MOST_ONE, AtMostOne)]
    for names, kind in ranges:
        check_ranges(make_dataclass("Args", [(name, kind[float]) for name in sorted(names)]), flags)
    check_ranges(make_dataclass("Args", [("group_size", GroupSize), ("seed", Seed), ("top_p", Probability)]), flags)
    OnlineFlags(**{flag.name: flags[flag.name] for flag in fields(OnlineFlags) if flag.name in flags}).check()
    get = flags.get
    check_sharding(get("parallel", "ddp"), get("shard_size"), get("cpu_offload", False), get("load_in_4bit", False))
    require(get("kl_coef") or not get("reference"), "--reference has no effect with --kl-coef 0. Set a coefficient.")
    if {"minibatches", "prompts_per_step", "group_size"} <= flags.keys():
        count = flags["prompts_per_step"] * flags["group_size"]
        require(flags["minibatches"] <= count, f"--minibatches must not exceed a step's {count} completions.")


class _ReleasedMeter(Meter):
    """Records what a released script leaves to its meter."""

    def describe(self, episodes: Sequence[Episode], held_out: bool = False) -> None:
        super().describe(episodes, held_out)
        if not held_out and any(episode.sampler_logps for episode in episodes):
            self.set({"ratio": 1.0, "clip_fraction": 0.0})

    def spread(self, name: str, values: Tensor) -> None:
        super().spread(name, values)
        if name == "advantage":
            self.idle = not values.any()


_say_once = cache(say)


def _fields_or_json(name: str, value: Any) -> dict[str, Any]:
    """A released script may carry whatever `asdict` and JSON take, even if that does not return as it was."""
    exact = values.fields_of(name, value)
    inexact = [field for field, x in exact.items() if not values.survives_json(x) and values.obstacle(x)]
    for field in inexact:
        with suppress(TypeError):  # the checkpoint refuses what JSON does not take either
            exact[field] = json.loads(json.dumps(asdict(value)[field]))
            _say_once(f"Warning: after a resume, {name}.{field} will come back as JSON's lists and dicts.")
    return exact


def _lend_later_flags(flags: type) -> None:
    """A fork may hand a copy of a released `Args` to the functions of today's scripts, which read these as well."""
    later = {"tis_cap": None, "eval_samples": 1, "eval_temperature": None, "eval_max_new_tokens": None}
    for name, value in (later | {"most_turns": property(lambda args: args.max_turns if args.env else 1)}).items():
        if not hasattr(flags, name):
            setattr(flags, name, value)


def with_flags(flags: dict[str, Any], make: Callable[..., T], *arguments: Any, **more: Any) -> T:
    """Call `make`, and fill each of its keyword-only parameters from the flag of the same name."""
    if isinstance(make, type) and issubclass(make, Run):  # the first thing that a released script makes
        check_flags(flags)
    names = [p.name for p in inspect.signature(make).parameters.values() if p.kind == p.KEYWORD_ONLY]
    return make(*arguments, **{name: flags[name] for name in names if name in flags} | more)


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
    cli.complete_flags = _lend_later_flags
    Run.origin = Origin(None, FIXED_FLAGS, _ReleasedMeter, _fields_or_json)
    for package, names in MOVED_MODULES.items():
        for name in names.split():
            module = sys.modules[f"common.{name}"] = import_module(f"common.{package}.{name}")
            setattr(sys.modules["common"], name, module)
    for (old, new), names in MOVED_NAMES.items():
        for name in names.split():
            _forward(import_module(f"common.{old}"), f"common.{new}", name)
