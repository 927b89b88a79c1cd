"""The one door into `_released`. That package loads when a program first asks for what only an earlier release had."""

import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

# By module and class. `_released.members` defines them.
OLD_MEMBERS = {
    ("common.episodes", "Episode"): ["PACKED", "peek"],
    ("common.policy", "Policy"): ["reading_budget", "cached", "block_sparse", "cache_bytes"],
    ("common.run.lifecycle", "Run"): ["origin", "first", "signal", "evaluation_due"],
}


def _find_spec(path: str, *_: Any) -> Any:
    return import_module("common._released").find_spec(path) if path.rpartition(".")[0] == "common" else None


def _attribute(module: ModuleType, name: str) -> Any:
    if name.startswith("_") and name != "__all__":  # many libraries look for such names in every module
        raise AttributeError(name)
    return import_module("common._released").attribute(module, name)


@dataclass
class _Member:
    """Holds a member's place in its class, until loading `_released` puts the real one there."""

    name: str

    def __get__(self, instance: object, kind: type) -> Any:
        import_module("common._released")
        return getattr(kind if instance is None else instance, self.name)


class _Setter(_Member):
    """For a member that acts when it is assigned to."""

    def __set__(self, instance: object, value: Any) -> None:
        import_module("common._released")
        setattr(instance, self.name, value)


def lend_later_flags(flags: type) -> None:
    """For a script whose flags do not inherit from `RunFlags`."""
    import_module("common._released").lend_later_flags(flags)


def watch() -> None:
    # Python asks both of these last, after it has found no such file or attribute.
    sys.meta_path.append(SimpleNamespace(find_spec=_find_spec))
    for name in ("", ".data", ".kernels", ".models", ".policy", ".rewards", ".run", ".sampling"):
        module = sys.modules[f"common{name}"]
        vars(module)["__getattr__"] = partial(_attribute, module)
    for (path, kind), names in OLD_MEMBERS.items():
        for name in names:
            setattr(getattr(sys.modules[path], kind), name, _Setter(name) if name == "signal" else _Member(name))
