"""Tools and environment classes, as TRL defines them."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from common.chat.user_code import call_all, load_function
from common.episodes import Episode, Message
from common.errors import UserError, brief, require


def environment_class(spec: str | None) -> Any:
    """The class that `--env` names. None for a function, or for no environment."""
    named = load_function(spec) if spec else None
    return named if inspect.isclass(named) else None


def _methods(instance: Any) -> dict[str, Callable[..., Any]]:
    """Found on the class, so that no property is read."""
    members = inspect.getmembers(type(instance), lambda member: inspect.isfunction(member) or inspect.ismethod(member))
    public = [name for name, _ in members if name[0] != "_" and name not in ("reset", "get_reward")]
    return {name: getattr(instance, name) for name in public}


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has several, with no common base
        name = getattr(function, "__name__", function)
        raise UserError(f"The tool {name} needs type hints and a Google-style docstring: {brief(error)}") from None


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except Exception as error:
        return {"error": str(error)}


def _attempt(functions: dict[str, Callable[..., Any]], name: str, arguments: dict[str, Any]) -> Any:
    """A tool's failure is the model's to deal with."""
    if name not in functions:
        return {"error": f"Tool {name} not found."}
    try:
        result = functions[name](**copy.deepcopy(arguments))
    except Exception as error:
        return {"error": str(error)}
    return _awaited(result) if inspect.isawaitable(result) else result


class Tools:
    def __init__(self, specs: Sequence[str], kind: Any = None) -> None:
        """`kind` is an environment class, whose public methods are tools too."""
        self.kind = kind
        self._instances: dict[tuple[int, ...], Any] = {}  # by the episodes' seeds
        functions = [*map(load_function, specs)]
        methods = []
        if kind:
            require(callable(getattr(kind, "reset", None)), f"The environment {kind.__name__} needs a method `reset`.")
            methods = [*_methods(*call_all([(f"The environment {kind.__name__}", kind)])).values()]
        self.schemas = [*map(_schema, functions + methods)]
        names = [schema["function"]["name"] for schema in self.schemas]
        require(len(set(names)) == len(names), f"Two tools have the same name: {', '.join(names)}.")
        self._functions = dict(zip(names, functions, strict=False))

    def reset(self, episodes: Sequence[Episode]) -> list[str | None]:
        """Give each episode an instance of its own, in the place of the last rollout's. Returns their first words."""
        what = f"The environment {self.kind.__name__}"
        instances = call_all([(what, self.kind)] * len(episodes))
        self._instances = {episode.seed: instance for episode, instance in zip(episodes, instances, strict=True)}
        rows = [copy.deepcopy(episode.prompt.columns) for episode in episodes]
        texts = call_all([(what, partial(x.reset, **row)) for x, row in zip(instances, rows, strict=True)])
        for text in texts:
            require(isinstance(text, str | None), f"{what}: reset must return text or None, not {brief(text, 80)}.")
        return texts

    def instances(self, episodes: Sequence[Episode]) -> list[Any]:
        known = not self.kind or all(episode.seed in self._instances for episode in episodes)
        require(known, "An environment class needs the script to call `task.begin(episodes)` before it samples.")
        return [self._instances.get(episode.seed) for episode in episodes]

    def run(self, episodes: Sequence[Episode]) -> list[list[Message]]:
        """For each episode, the results of its last turn's calls."""
        calls = [[call["function"] for call in episode.turns[-1]["tool_calls"]] for episode in episodes]
        attempts = [
            (f"The tool {call['name']}", partial(_attempt, functions, call["name"], call["arguments"]))
            for instance, own in zip(self.instances(episodes), calls, strict=True)
            for functions in [self._functions | _methods(instance)]
            for call in own
        ]
        # The model can put half of a surrogate pair into a call, and a tool may hand it back.
        results = (str(result).encode(errors="replace").decode() for result in call_all(attempts))
        return [[{"role": "tool", "name": call["name"], "content": next(results)} for call in own] for own in calls]
