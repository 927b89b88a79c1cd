"""The import paths and names of earlier releases, which keep working. This package loads when one is first used."""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, make_dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor

from common._old_paths import OLD_MEMBERS
from common._released import members
from common.console import say
from common.episodes import Episode
from common.errors import require
from common.flags import AtMostOne, GroupSize, NonNegative, Positive, Probability, Seed, check_ranges
from common.run import values
from common.run.flags import OnlineFlags, check_sharding
from common.run.lifecycle import Origin, Run
from common.run.metrics import Meter

T = TypeVar("T")

# `common.NAME` is the very same module as `common.PACKAGE.NAME`. `OLD=NEW` is a name that changed.
MOVED_MODULES = {
    "chat": "environment tokenizer user_code",
    "data": "builtin_tasks columns groups readers",
    "rewards": "answers builtin_rewards reward_model",
    "run": "checkpoints cli export files logs metrics",
    "kernels": "logprobs",
    "fast": "attention",
    "fast.cpu": "heap linear native panels",
    "models": "lora packing=batches padded=batches planning=batches",
    "sampling": "probe sampler",
    "_released": "decoding pointwise=cut",
}
# (the module that had the names, the one that has them now): the names.
MOVED_NAMES = {
    ("answers", "rewards.answers"): "is_doubtful=matches_only_as_text",
    ("answers", "rewards.arithmetic"): "MAX_EXPRESSION_CHARS arithmetic",
    ("rewards", "rewards.scoring"): "EXTRA_INPUTS Reward Rewards STANDARD_INPUTS",
    ("columns", "chat.messages"): "as_content as_messages from_json",
    ("data", "errors"): "located",
    ("data", "data.prompts"): (
        "CHUNK_ROWS MAX_CHARS_PER_TOKEN Order PromptFormat Tally fingerprint held_out_sources load_prompts"
    ),
    ("cli", "_released"): "AT_MOST_ONE POSITIVE check_flags with_flags",
    ("run", "_released"): "FIXED_FLAGS",
    ("logs", "run.stalls"): "QUIET_STEPS",
    ("run", "run.lifecycle"): "OWN_FILES Run",
    ("kernels", "kernels.triton_logprobs"): "BLOCK gradient_kernel stats_kernel tile_gradient tile_stats",
    ("attention", "fast.patches"): "install",
    ("linear", "fast.patches"): "reroute",
    ("linear", "_released.cut"): "HalvedLinear halve_weights",
    ("packing", "fast.packing"): "Tree merge pack shared_length",
    ("padded", "sampling.other_models"): "CACHE_NAMES PaddedDecoder",
    ("planning", "_released"): "Growth",
    ("policy", "_released"): "READING_ROOM",
    ("policy", "models.settings"): "DEFAULT_ROOM",
    ("models", "models.loader"): "Kind LOADERS LogitTransform Source decoder_layers fingerprint load loading",
    ("probe", "fast.path"): "WINDOW_SETTINGS",
    ("probe", "_released.cut"): "block_sparse_problem",
    ("sampling", "sampling.draws"): "draw random_numbers",
}
HOMES = {
    f"common.{name.partition('=')[0]}": f"common.{home}.{name.rpartition('=')[2]}"
    for home, names in MOVED_MODULES.items()
    for name in names.split()
}

Growth = Callable[[int, int], int]
READING_ROOM = 2048  # it has no effect: batches have one size, with or without a gradient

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


def lend_later_flags(flags: type) -> None:
    """A fork may hand a copy of a released `Args` to the functions of today's scripts, which read these as well."""
    later: dict[str, Any] = {"tis_cap": None, "eval_samples": 1, "eval_temperature": None, "eval_max_new_tokens": None}
    later["for_evaluation"] = OnlineFlags.for_evaluation
    for name, value in (later | {"most_turns": property(lambda args: args.max_turns if args.env else 1)}).items():
        if not hasattr(flags, name):
            setattr(flags, name, value)


ORIGIN = Origin(None, FIXED_FLAGS, _ReleasedMeter, _fields_or_json)  # of a run that is made without `from_flags`


def with_flags(flags: dict[str, Any], make: Callable[..., T], *arguments: Any, **more: Any) -> T:
    """Call `make`, and fill each of its keyword-only parameters from the flag of the same name."""
    if isinstance(make, type) and issubclass(make, Run):  # the first thing that a released script makes
        check_flags(flags)
    names = [p.name for p in inspect.signature(make).parameters.values() if p.kind == p.KEYWORD_ONLY]
    return make(*arguments, **{name: flags[name] for name in names if name in flags} | more)


def _forward(module: ModuleType, old: str, home: str, new: str) -> None:
    """Make reading or patching `module.old` do so to `home.new`, which is not imported until then."""

    def read(_: ModuleType) -> Any:
        return getattr(import_module(home), new)

    def write(_: ModuleType, value: Any) -> None:
        setattr(import_module(home), new, value)

    def delete(_: ModuleType) -> None:
        delattr(import_module(home), new)

    if type(module) is ModuleType:  # a property needs a class
        module.__class__ = type("module", (ModuleType,), {})
    setattr(type(module), old, property(read, write, delete))
    if home in sys.modules:
        vars(module)[old] = read(module)  # for `import *` and `dir`


def _restore_names(path: str) -> None:
    """Give the module at this released path the names that have left it."""
    for (old_home, home), names in MOVED_NAMES.items():
        if path == f"common.{old_home}":
            for old, _, new in (name.partition("=") for name in names.split()):
                _forward(sys.modules[path], old, f"common.{home}", new or old)


class _Alias:
    """An import loader. Python returns whatever `exec_module` leaves in `sys.modules`."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = import_module(HOMES[placeholder.__name__])
        _restore_names(placeholder.__name__)


def find_spec(path: str) -> ModuleSpec | None:
    return ModuleSpec(path, _Alias()) if path in HOMES else None  # type: ignore[arg-type]


def attribute(module: ModuleType, name: str) -> Any:
    """A name that is not in the module today."""
    if f"{module.__name__}.{name}" in HOMES:
        return import_module(f"{module.__name__}.{name}")
    return object.__getattribute__(module, name)


for kept in {f"common.{old_home}" for old_home, _ in MOVED_NAMES} - HOMES.keys():
    _restore_names(kept)

members.Run.origin = ORIGIN  # type: ignore[attr-defined]
for (path, kind), names in OLD_MEMBERS.items():
    for name in names:
        setattr(getattr(sys.modules[path], kind), name, vars(getattr(members, kind))[name])
