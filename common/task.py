"""What an online script trains on: prompts, reward functions and an optional environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from common import ranks
from common.chat.environment import Environment, environment_class
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data import builtin_tasks
from common.data.held_out import load_splits, problem
from common.data.prompts import DataFlags, Order, PromptFormat, held_out_sources, load_prompts, warn_of_inexact_golds
from common.episodes import Episode, Prompt
from common.errors import located, require
from common.flags import GroupSize, NonNegative, Positive
from common.models.settings import PolicyFlags
from common.rewards.scoring import Rewards


@dataclass(kw_only=True)
class TaskFlags(PolicyFlags, DataFlags):  # a reward model follows the policy's --precision
    answer_column: str | None = None  # the column of the gold answer, or a dotted path such as meta.gold
    reward: tuple[str, ...] = ()  # built-in names, file.py:function or model:ID[:LABEL]; the default is the task's
    reward_weights: tuple[float, ...] = ()  # one weight for each reward; by default all are 1
    conversational: bool = False  # pass message lists to reward functions, even if a row's prompt is text
    tools: tuple[str, ...] = ()  # file.py:function for each tool that the policy may call
    env: str | None = None  # file.py:Class whose methods are tools, or file.py:function that replies to each turn
    max_turns: Positive[int] = 4  # maximum number of assistant turns, with --tools or --env
    stop: tuple[str, ...] = ()  # strings that end a completion, as the stop tokens do
    eval_samples: GroupSize = 1  # completions for each held-out prompt
    eval_temperature: NonNegative[float | None] = None  # by default --temperature; 0 is greedy decoding
    eval_max_new_tokens: Positive[int | None] = None  # by default --max-new-tokens

    def __post_init__(self) -> None:
        if self.eval_dataset and self.dataset == DataFlags.dataset and getattr(self, "steps", None) == 0:
            self.dataset = self.eval_dataset  # so that the default reward and length follow the evaluation data
        self.reward = self.reward or (("none",) if self._env_rewards else builtin_tasks.default_reward(self.dataset))

    @property
    def _env_rewards(self) -> bool:
        return hasattr(environment_class(self.env), "get_reward")

    @property
    def has_reward(self) -> bool:
        return self.reward != ("none",) or self._env_rewards

    @property
    def most_turns(self) -> int:
        return self.max_turns if self.env or self.tools else 1

    def default_max_new_tokens(self) -> int:
        return builtin_tasks.default_max_new_tokens(self.dataset)

    def for_evaluation(self: Any) -> Any:
        """A copy of a script's flags, in which the --eval-... flags replace the sampling flags."""
        return replace(
            self,
            group_size=self.eval_samples,
            max_new_tokens=self.eval_max_new_tokens or self.max_new_tokens,
            temperature=self.eval_temperature or self.temperature,
            top_k=1 if self.eval_greedy or self.eval_temperature == 0 else self.top_k,
        )

    def check(self) -> None:
        super().check()
        require(all(self.stop), "--stop takes strings that are not empty.")
        greedy = getattr(self, "eval_greedy", False)
        require(not (greedy and self.eval_temperature), "--eval-temperature needs --no-eval-greedy.")
        alike = (greedy or self.eval_temperature == 0) and self.most_turns == 1
        require(self.eval_samples == 1 or not alike, "--eval-samples would all be the same in a greedy evaluation.")
        evaluates = self.holdout or held_out_sources(self.dataset, self.eval_dataset)
        unused = self.eval_samples > 1 or self.eval_temperature is not None or self.eval_max_new_tokens
        require(evaluates or not unused, "There is nothing to evaluate on. Pass --eval-dataset or --holdout.")


class Task:
    """Training prompts, held-out prompts and their rewards. Each argument is the flag of the same name."""

    def __init__(
        self,
        form: PromptFormat,
        *,
        dataset: Sequence[str],
        reward: Sequence[str],
        max_new_tokens: int,
        reward_weights: Sequence[float] = (),
        eval_dataset: Sequence[str] = (),
        eval_prompts: int | None = None,
        env: str | None = None,
        max_turns: int = 1,
        seed: int = 0,
        steps: int = 0,
        precision: str = "auto",
        tools: Sequence[str] = (),
        conversational: bool = False,
        holdout: int = 0,
        eval_max_new_tokens: int | None = None,
    ) -> None:
        multi_turn = bool(env or tools)
        self.tokenizer, self.steps = form.tokenizer, steps
        turns, eval_tokens = max_turns if multi_turn else 1, eval_max_new_tokens or max_new_tokens
        self.max_tokens = max_new_tokens * turns  # the most tokens that the policy samples in an episode
        self.rewards = Rewards(reward, reward_weights, form.tokenizer, self.max_tokens, precision, conversational)
        self.rewards.turns, self.rewards.held_out_max_tokens = turns, eval_tokens * turns
        self.environment = None
        if multi_turn:
            self.environment = environment = Environment(env, form.tokenizer, turns, max_new_tokens, tools, eval_tokens)
            if environment.schemas:
                form.tokenizer.enable_calls(environment.schemas, form.options)
                form = replace(form, options=form.options | {"tools": environment.schemas})
            if environment.kind:
                self.rewards.use_environments(environment.kind, environment.instances)
                form = replace(form, may_be_empty=True)
        self._form = form

        def load(source: str, held_out: bool) -> list[Prompt]:
            room = eval_tokens if held_out else max(max_new_tokens, eval_tokens if holdout else 0)
            return load_prompts(source, form, room, self.rewards.needs_gold, held_out)

        self.train, self.held_out, self.fingerprint = load_splits(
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
        self.longest_prompt = max(len(prompt.ids) for prompt in prompts)
        self.reward_bytes = self.rewards.model_bytes
        self.has_images = any(prompt.images for prompt in prompts)
        self.longest = (
            form.tokenizer.source.context if multi_turn else self.longest_prompt + max(max_new_tokens, eval_tokens)
        )

    @classmethod
    def from_flags(cls, args: TaskFlags, *, max_new_tokens: int | None, steps: int, seed: int, now: datetime) -> Self:
        assert max_new_tokens
        tokenizer = Tokenizer.from_flags(args, now, args.stop)
        return cls(
            PromptFormat.from_flags(args, tokenizer, args.answer_column),
            dataset=args.dataset,
            eval_dataset=args.eval_dataset,
            eval_prompts=args.eval_prompts,
            reward=args.reward,
            reward_weights=args.reward_weights,
            env=args.env,
            tools=args.tools,
            holdout=args.holdout,
            eval_max_new_tokens=args.eval_max_new_tokens,
            conversational=args.conversational,
            max_turns=args.max_turns,
            precision=args.precision,
            max_new_tokens=max_new_tokens,
            steps=steps,
            seed=seed,
        )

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
                    require(self.environment.has_room(episode, 0), "the model's context would have no room for a reply")
            ranks.gather([])  # if a signal interrupted a reset, all ranks must know before they gather weights
        return episodes

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Record the turn just sampled, and run tools or the environment. Returns the episodes that continue."""
        for episode in episodes:
            self.tokenizer.close_turn(episode)
        return self.environment.respond(episodes) if self.environment else []

    def score(self, episodes: Sequence[Episode], step: int) -> None:
        self.rewards.score(episodes, step, self.steps)


def new_episodes(prompts: Sequence[Prompt], group_size: int, seed: tuple[int, ...]) -> list[Episode]:
    """This rank's share of the groups. An episode's seed depends on its index in the step, and not on the rank."""
    mine = ranks.share(list(enumerate(prompts)))
    return [Episode(prompt, (*seed, p, g)) for p, prompt in mine for g in range(group_size)]
