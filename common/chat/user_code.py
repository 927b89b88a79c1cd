"""Load and call the functions that users name as `file.py:function`."""

import asyncio
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from common.errors import UserCodeError, UserError, brief, require


def _blame(what: str, error: BaseException) -> UserCodeError:
    """An error whose traceback starts in the user's own code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((__file__, "<frozen")):
        frames = frames.tb_next
    failure = UserCodeError(f"{what} raised {type(error).__name__}: {brief(error)}")
    failure.__cause__ = error.with_traceback(frames)
    return failure


@cache
def _import(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"  # cannot hide a real module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # the file may import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise _blame(f"Importing {path}", error)  # noqa: B904
    return module


def load_function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    require(file.endswith(".py") and name, f"{spec} must have the form file.py:function.")
    require(Path(file).expanduser().is_file(), f"The file {file} does not exist.")
    module = _import(Path(file).expanduser().resolve())
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{file} has no function {name!r}. It defines: {', '.join(own) or 'nothing'}.")
    return function


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since a user's client may stay bound to the first one it meets."""
    return asyncio.new_event_loop()


def call_all(calls: Sequence[tuple[str, Callable[[], Any]]]) -> list[Any]:
    """The results of (description, function) pairs. Plain functions run in turn, async ones concurrently."""

    async def finish(what: str, result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return _blame(what, error)

    async def finish_all() -> list[Any]:
        return await asyncio.gather(*(finish(what, result) for (what, _), result in zip(calls, results, strict=True)))

    results = []
    for what, function in calls:
        try:
            results.append(function())  # outside the loop, in case it starts one of its own
        except (UserError, torch.OutOfMemoryError):
            raise  # these have messages of their own
        except Exception as error:
            raise _blame(what, error)  # noqa: B904
    if any(inspect.isawaitable(result) for result in results):
        results = _loop().run_until_complete(finish_all())
    for result in results:
        if isinstance(result, UserCodeError):
            raise result
    return results
