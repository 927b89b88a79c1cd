"""What an online script trains on: prompts, reward functions and an optional environment."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from common import ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data.held_out import load_splits, problem
from common.data.prompts import Order, PromptFormat, load_prompts, warn_of_inexact_golds
from common.episodes import Episode, Prompt
from common.errors import located, require
from common.extras.agents.environment import Environment, environment_class
from common.extras.answers.tasks import TASKS
from common.rewards.scoring import Rewards


def scores_itself(env: str | None) -> bool:
    """Whether `--env` names a class that has a `get_reward` method."""
    return hasattr(environment_class(env), "get_reward")


def default_reward(dataset: Sequence[str], env: str | None) -> tuple[str, ...]:
    if scores_itself(env):
        return ("none",)
    return (TASKS[dataset[0]].reward if len(dataset) == 1 and dataset[0] in TASKS else "answer",)


def default_max_new_tokens(dataset: Sequence[str]) -> int:
    return TASKS[dataset[0]].max_new_tokens if len(dataset) == 1 and dataset[0] in TASKS else 256


class Task:
    """Training prompts, held-out prompts and their rewards. Each keyword is the flag of the same name."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        dataset: Sequence[str],
        prompt: str | None = None,
        system_prompt: str | None = None,
        answer_column: str | None = None,
        max_prompt_tokens: int = 1024,
        max_new_tokens: int,
        reward: Sequence[str],
        reward_weights: Sequence[float] = (),
        conversational: bool = False,
        precision: str = "auto",  # of a reward model
        tools: Sequence[str] = (),
        env: str | None = None,
        max_turns: int = 1,
        eval_dataset: Sequence[str] = (),
        eval_prompts: int | None = None,
        eval_max_new_tokens: int | None = None,
        holdout: int = 0,
        steps: int = 0,
        seed: int = 0,
    ) -> None:
        self.tokenizer, self.steps = tokenizer, steps
        multi_turn = bool(env or tools)
        form = PromptFormat(
            tokenizer,
            prompt=prompt,
            system_prompt=system_prompt,
            answer_column=answer_column,
            max_prompt_tokens=max_prompt_tokens,
            options=tokenizer.template_options,
            one_turn=not multi_turn,
        )
        turns, eval_tokens = max_turns if multi_turn else 1, eval_max_new_tokens or max_new_tokens
        self.max_tokens = max_new_tokens * turns  # the most tokens that the policy samples in an episode
        self.rewards = Rewards(reward, reward_weights, tokenizer, self.max_tokens, precision, conversational)
        self.rewards.turns, self.rewards.held_out_max_tokens = turns, eval_tokens * turns
        self.environment = None
        if multi_turn:
            self.environment = environment = Environment(env, tokenizer, turns, max_new_tokens, tools, eval_tokens)
            if environment.schemas:
                tokenizer.enable_calls(environment.schemas, form.options)
                form = replace(form, options=form.options | {"tools": environment.schemas})
            if environment.kind:
                self.rewards.use_environments(environment.kind, environment.instances)
                form = replace(form, may_be_empty=True)
        self._form = form

        def load(source: str, held_out: bool) -> list[Prompt]:
            room = eval_tokens if held_out else max(max_new_tokens, eval_tokens if holdout else 0)
            return load_prompts(source, form, room, self.rewards.needs_gold, held_out)

        self.train, self.held_out, self.fingerprint, self.coverage = load_splits(
            load, dataset, eval_dataset, eval_prompts, holdout, check_overlap=steps > 0 and not form.may_be_empty
        )
        weights = [f"{reward.name} (weight {reward.weight:g})" for reward in self.rewards.rewards]
        say(f"Rewards: {', '.join(weights) or 'none'}.")
        if self.held_out:
            names = [reward.name for reward in self.rewards.rewards]
            size = f"{len({*map(problem, self.held_out)}):,} prompts in {len(self.held_out):,} rows"
            scoring = f"reward {', '.join(names)}. pass@k counts scores of 1 or more from {names[0]}" if names else ""
            say(f"Evaluation: {size}, at most {eval_tokens} new tokens, {scoring or 'no reward'}.")
        prompts = self.train + self.held_out
        self.rewards.use_columns({name for prompt in prompts for name in prompt.columns})
        form.show(self.train[0])
        if {"answer", "strict_answer", "finished_answer"} & {*reward} and "math_verify" not in reward:
            warn_of_inexact_golds(self.train)
        self.order = Order(len(self.train), seed)
        longest_prompt = max(len(prompt.ids) for prompt in prompts)
        self.sizes: dict[str, Any] = {  # for the policy's `Settings`
            "longest": tokenizer.source.context if multi_turn else longest_prompt + max(max_new_tokens, eval_tokens),
            "longest_prompt": longest_prompt,
            "many_turns": turns > 1,
            "images": any(prompt.images for prompt in prompts),
            "reward_bytes": self.rewards.model_bytes,
        }

    def next_prompts(self, count: int) -> list[Prompt]:
        self.order.size = len(self.train)  # an old checkpoint may have restored another number of rows
        self.rewards.epoch = self.order.position / self.order.size
        return [self.train[i] for i in self.order.take(count)]

    def begin(self, episodes: list[Episode]) -> list[Episode]:
        """Create and reset an environment instance for each episode. `reset` may add text to the prompt."""
        if self.environment and self.environment.kind:
            for episode, text in zip(episodes, self.environment.reset(episodes), strict=True):
                with located(f"{self.environment.name} cannot use the text that `reset` returned"):
                    episode.prompt = self._form.appended(episode.prompt, text) if text else episode.prompt
                    require(self.environment.has_room(episode, 0), "the model's context has no room for a completion")
            ranks.gather([])  # if a signal interrupted a reset, all ranks must know before they gather weights
        return episodes

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Record the turn just sampled, and run tools or the environment. Returns the episodes that continue."""
        for episode in episodes:
            self.tokenizer.close_turn(episode)
        return self.environment.respond(episodes) if self.environment else []

    def score(self, episodes: Sequence[Episode], step: int) -> None:
        """Each held-out set gets its own calls, so that what a reward passes to `log_metric` is about that set."""
        for _, members in groupby(episodes, key=lambda episode: episode.prompt.held_out):
            self.rewards.score(list(members), step, self.steps)


def new_episodes(prompts: Sequence[Prompt], group_size: int, seed: tuple[int, ...]) -> list[Episode]:
    """This rank's share of the groups. An episode's seed depends on its index in the step, and not on the rank."""
    mine = ranks.share(list(enumerate(prompts)))
    return [Episode(prompt, (*seed, p, g)) for p, prompt in mine for g in range(group_size)]
