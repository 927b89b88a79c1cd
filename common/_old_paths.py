"""Load `_released` when a program first asks for a module or a name that only an earlier release had."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any


def _find_spec(path: str, *_: Any) -> Any:
    return import_module("common._released").find_spec(path) if path.rpartition(".")[0] == "common" else None


def _attribute(module: ModuleType, name: str) -> Any:
    if name.startswith("_") and name != "__all__":  # many libraries look for such names in every module
        raise AttributeError(name)
    return import_module("common._released").attribute(module, name)


def watch() -> None:
    """Python asks both of these last, after it has found no such file or attribute."""
    sys.meta_path.append(SimpleNamespace(find_spec=_find_spec))
    for name in ("", ".data", ".kernels", ".models", ".policy", ".rewards", ".run", ".sampling"):
        module = sys.modules[f"common{name}"]
        vars(module)["__getattr__"] = partial(_attribute, module)
