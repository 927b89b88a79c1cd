"""Multi-turn episodes. Tools reply to the policy's tool calls, and the --env function replies to its other turns.

Tools and environment classes follow TRL's definitions.
"""

import asyncio
import copy
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from common import ranks
from common.chat.messages import as_content, as_messages, conversation_of
from common.chat.seeding import Seeded
from common.chat.tokenizer import Tokenizer
from common.chat.user_code import call_all, load_function
from common.console import printable
from common.data.prompts import PromptFormat
from common.episodes import CALL_FAILED, Episode, Message, Prompt
from common.errors import UserError, brief, located, require
from common.extras.agents.calls import enable_calls, read_turn
from common.extras.agents.results import ListText, attempt, with_lists
from common.extras.turns import between_turns
from common.rewards.scoring import Reward

MAX_ANSWER_CHARS = 2**20


def environment_class(spec: str | None) -> Any:
    """The class that `--env` names. None for a function, or for no environment."""
    named = load_function(spec) if spec else None
    return named if inspect.isclass(named) else None


def _methods(instance: Any) -> dict[str, Callable[..., Any]]:
    """The instance's tools. They are looked up on its class, so that no property is evaluated."""
    members = inspect.getmembers(type(instance), lambda member: inspect.isfunction(member) or inspect.ismethod(member))
    public = [name for name, _ in members if name[0] != "_" and name not in ("reset", "get_reward")]
    return {name: getattr(instance, name) for name in public}


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises several types, with no common base class
        name = getattr(function, "__name__", function)
        raise UserError(f"The tool {name} needs type hints and a Google-style docstring: {brief(error)}") from None


def _own_rewards(kind: Any) -> list[Reward]:
    """The class's `get_reward`, if it has one."""

    def plain(environments: list[Any]) -> list[Any]:
        return [environment.get_reward() for environment in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return await asyncio.gather(*plain(environments))

    if not (get_reward := getattr(kind, "get_reward", None)):
        return []
    return [Reward(kind.__name__, awaited if inspect.iscoroutinefunction(get_reward) else plain, 1)]


def _appended(form: PromptFormat, prompt: Prompt, text: str) -> Prompt:
    """The prompt with an environment's text appended to its last message."""
    if isinstance(prompt.content, str):
        return form.encoded_again(replace(prompt, content=prompt.content + text))
    *earlier, last = prompt.content
    more = [{"type": "text", "text": text}] if isinstance(last["content"], list) else text
    return form.encoded_again(replace(prompt, content=[*earlier, last | {"content": last["content"] + more}]))


class Environment:
    """`spec` names a class, or `function(messages, row)`, which returns the next messages or None."""

    def __init__(
        self,
        spec: str | None,
        tokenizer: Tokenizer,
        max_turns: int,
        max_new_tokens: int,
        tools: Sequence[str] = (),
        eval_tokens: int = 0,
    ) -> None:
        self.kind = environment_class(spec)
        flag = "--env" if spec else "--tools"
        require(tokenizer.source.kind != "encoder-decoder", f"{flag} does not work with an encoder-decoder model.")
        self.name = f"The environment {spec}" if spec else "A tool"
        self.function: Any = load_function(spec) if spec and not self.kind else None
        self.tokenizer, self.max_turns, self.max_new_tokens = tokenizer, max_turns, max_new_tokens
        self.eval_tokens = eval_tokens or max_new_tokens
        self._instances: dict[tuple[int, ...], Any] = {}  # one for each episode, keyed by its seed
        self._reported: set[str] = set()  # the tools whose traceback has been shown

        functions = [*map(load_function, tools)]
        if self.kind:
            require(callable(getattr(self.kind, "reset", None)), f"{self.name} needs a method `reset`.")
            functions += _methods(*call_all([(self.name, self.kind)])).values()
        self.schemas = [*map(_schema, functions)]
        names = [schema["function"]["name"] for schema in self.schemas]
        require(len(set(names)) == len(names), f"Two tools have the same name: {', '.join(names)}.")
        self._tools = dict(zip(names, functions, strict=True))  # each episode overrides the methods with its own
        self.syntax = enable_calls(tokenizer, self.schemas) if self.schemas else None
        self.template_options = {"tools": self.schemas} if self.schemas else {}
        self.rewards = _own_rewards(self.kind)
        self.input_names = ["environments"] if self.kind else []  # which rewards may take

    def reward_inputs(self, reward: Reward, inputs: dict[str, Any], episodes: Sequence[Episode]) -> dict[str, Any]:
        """A reward's inputs, with the instances. The user's own rewards get a tool's list as a list."""
        for name in inputs.keys() & {"completions", "conversation"} if not reward.is_built_in else ():
            inputs[name] = [x if isinstance(x, str) else with_lists(x) for x in inputs[name]]
        if self.kind and (reward.takes_all or "environments" in reward.takes):
            inputs["environments"] = self.instances(episodes)
        return inputs

    def begin(self, episodes: Sequence[Episode], form: PromptFormat) -> None:
        """Reset a class's instance for each episode, and add its text to the prompt."""
        if not self.kind:
            return
        for episode, text in zip(episodes, self._reset(episodes), strict=True):
            with located(f"{self.name} cannot use the text that `reset` returned"):
                episode.prompt = _appended(form, episode.prompt, text) if text else episode.prompt
                require(self.has_room(episode, 0), "the model's context has no room for a completion")
        ranks.stop_if_one_left()  # a signal may have ended a reset, and all ranks must know before they gather weights

    def _reset(self, episodes: Sequence[Episode]) -> list[str | None]:
        """Give each episode a new instance of the class. Returns the text that each adds to its prompt.

        The episodes of a group get the same random numbers here, and so the same task.
        """
        instances = call_all([(self.name, Seeded(self.kind, (*e.seed[:-1], 0))) for e in episodes])
        self._instances = {episode.seed: instance for episode, instance in zip(episodes, instances, strict=True)}
        calls = []
        for episode, instance in zip(episodes, instances, strict=True):
            reset = partial(instance.reset, **copy.deepcopy(episode.prompt.columns))
            calls.append((self.name, Seeded(reset, (*episode.seed[:-1], 1))))
        texts = call_all(calls)
        for text in texts:
            require(isinstance(text, str | None), f"{self.name}: reset must return text or None, not {brief(text)}.")
        return texts

    def instances(self, episodes: Sequence[Episode]) -> list[Any]:
        known = not self.kind or all(episode.seed in self._instances for episode in episodes)
        require(known, "An environment class needs the script to call `task.begin(episodes)` before it samples.")
        return [self._instances.get(episode.seed) for episode in episodes]

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Record each turn, and let the tools or the environment reply to it. Returns the episodes that continue.

        The last turn's action is run too, but the policy has no turn left in which to see the reply.
        """
        for episode in episodes:
            episode.turns.append(read_turn(self.tokenizer, episode, self.syntax))
        moved = [episode for episode in episodes if episode.finished]
        answers = self._run_tools([e for e in moved if self.schemas and e.turns[-1].get("tool_calls")])
        if self.function:
            others = [e for e in moved if id(e) not in answers]
            calls = []
            for episode in others:
                inputs = copy.deepcopy((conversation_of(episode), episode.prompt.columns))
                calls.append((self.name, Seeded(partial(self.function, *inputs), (*episode.seed, len(episode.turns)))))
            answers |= zip(map(id, others), call_all(calls), strict=True)
        going = [e for e in moved if sum(turn["role"] == "assistant" for turn in e.turns) < self.max_turns]
        return [e for e in going if answers.get(id(e)) is not None and self._extend(e, answers[id(e)])]

    def _run_tools(self, episodes: Sequence[Episode]) -> dict[int, list[Message]]:
        """The results of each episode's latest calls, by the episode's `id`."""
        calls, attempts = [], []
        for episode, instance in zip(episodes, self.instances(episodes), strict=True):
            for number, call in enumerate(call["function"] for call in episode.turns[-1]["tool_calls"]):
                run = partial(attempt, self._tools | _methods(instance), **call)
                calls.append((episode, call))
                seed = (*episode.seed, len(episode.turns), number)
                attempts.append((f"The tool {call['name']}", Seeded(run, seed)))
        answers: dict[int, list[Message]] = {}
        for (episode, call), result in zip(calls, call_all(attempts), strict=True):
            failed = isinstance(result, BaseException)
            episode.notes.setdefault(CALL_FAILED, []).append(failed)
            if failed:
                self._report(call["name"], result)
                result = {"error": str(result) if isinstance(result, Exception) else repr(result)}
            # The model can write a lone surrogate in a call, and a tool may return it.
            text = str(result).encode(errors="replace").decode()
            text = ListText(text, result) if isinstance(result, list) else text
            answers.setdefault(id(episode), []).append({"role": "tool", "name": call["name"], "content": text})
        return answers

    def _report(self, name: str, error: BaseException) -> None:
        """Print a tool's first traceback. A call with a wrong name or wrong arguments has no traceback."""
        frames = error.__traceback__ and error.__traceback__.tb_next
        if frames and name not in self._reported:
            self._reported.add(name)
            text = "".join(traceback.format_exception(error.with_traceback(frames)))
            notice = f"Warning: the tool {name} failed on rank {ranks.rank()}. Its later errors go only to the model."
            print(printable(f"{notice}\n{text}"), file=sys.stderr, flush=True)

    def has_room(self, episode: Episode, more: int) -> bool:
        """Whether the context has room for `more` tokens and then a turn of the maximum length."""
        turn = self.eval_tokens if episode.prompt.held_out else self.max_new_tokens
        return len(episode.sequence) + more + turn <= self.tokenizer.source.context

    def _extend(self, episode: Episode, result: Any) -> bool:
        """Append the environment's reply. Returns False if the context has no room for it and another turn."""
        with located(f"{self.name} returned an invalid value"):
            messages = as_messages(as_content(result))
            valid = messages and all(m["role"] != "assistant" and isinstance(m["content"], str) for m in messages)
            require(valid, "return None, or text messages that are not the assistant's")
        size = sum(len(message["content"]) for message in messages)
        episode.finished = False
        if size > MAX_ANSWER_CHARS and not self.function:  # it cannot fit, so do not tokenize it
            return False
        with located(f"{self.name} returned a reply that cannot be given to the model"):
            require(size <= MAX_ANSWER_CHARS, f"it has {size:,} characters, and at most {MAX_ANSWER_CHARS:,} fit")
            ids = self.tokenizer.checked(between_turns(self.tokenizer, episode, messages))
        if not self.has_room(episode, len(ids)):
            return False
        episode.extend(ids, chosen=False)
        episode.turns += messages
        episode.turn_start = len(episode.ids)
        return True
