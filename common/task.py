"""What an online script trains on: prompts, reward functions and an optional environment."""

from collections.abc import Sequence
from itertools import groupby

from common import parts, ranks
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data.held_out import load_splits, problem
from common.data.prompts import Order, PromptFormat, load_prompts
from common.episodes import Episode, Prompt
from common.models.settings import Sizes
from common.rewards.scoring import Rewards, load_rewards


def scores_itself(env: str | None) -> bool:
    """Whether `--env` names a class that has a `get_reward` method."""
    return bool(env) and hasattr(parts.agents().environment_class(env), "get_reward")


def _defaults(dataset: Sequence[str]) -> tuple[str, int]:
    """The reward and the number of new tokens. A built-in task has its own."""
    if len(dataset) == 1 and dataset[0] in parts.BUILT_IN_TASKS:
        task = parts.answers().TASKS[dataset[0]]
        return task.reward, task.max_new_tokens
    return "answer", 256


def default_reward(dataset: Sequence[str], env: str | None) -> tuple[str, ...]:
    return ("none",) if scores_itself(env) else (_defaults(dataset)[0],)


def default_max_new_tokens(dataset: Sequence[str]) -> int:
    return _defaults(dataset)[1]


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
        multi_turn, eval_tokens = bool(env or tools), eval_max_new_tokens or max_new_tokens
        turns = max_turns if multi_turn else 1
        self.max_tokens = max_new_tokens * turns  # the most tokens that the policy samples in an episode

        # 1. The user's code, and the rewards
        functions = load_rewards(reward, reward_weights, tokenizer, precision)
        options, has_reset, self.environment = tokenizer.template_options, False, None
        # A model with channels, such as gpt-oss, can write tool calls in any run.
        if multi_turn or (tokenizer.template and tokenizer.template.thinking.header):
            self.environment = parts.agents().Environment(env, tokenizer, turns, max_new_tokens, tools, eval_tokens)
            options, has_reset = options | self.environment.template_options, bool(self.environment.kind)
            functions += self.environment.rewards
        needs_gold = any("gold_answer" in function.takes for function in functions)

        # 2. The data
        self._form = PromptFormat(
            tokenizer,
            prompt=prompt,
            system_prompt=system_prompt,
            answer_column=answer_column,
            max_prompt_tokens=max_prompt_tokens,
            options=options,
            may_be_empty=has_reset,
            one_turn=not multi_turn,
        )

        def load(source: str, held_out: bool) -> list[Prompt]:
            room = eval_tokens if held_out else max(max_new_tokens, eval_tokens if holdout else 0)
            return load_prompts(source, self._form, room, needs_gold, held_out)

        self.train, self.held_out, self.fingerprint, self.coverage = load_splits(
            load, dataset, eval_dataset, eval_prompts, holdout, check_overlap=steps > 0 and not has_reset
        )
        if needs_gold:
            parts.answers().check_golds(self.train, self.held_out, reward)
        self.order, self._epoch = Order(len(self.train), seed), 0.0

        # 3. What depends on both
        prompts = self.train + self.held_out
        self.rewards = Rewards(
            functions,
            tokenizer,
            self.max_tokens,
            held_out_max_tokens=eval_tokens * turns,
            turns=turns,
            columns={name for prompt in prompts for name in prompt.columns},
            conversational=conversational,
            environment=self.environment,
        )
        longest_prompt = max(len(prompt.ids) for prompt in prompts)
        self.sizes = Sizes(
            longest=tokenizer.source.context if multi_turn else longest_prompt + max(max_new_tokens, eval_tokens),
            longest_prompt=longest_prompt,
            many_turns=turns > 1,
            images=any(prompt.images for prompt in prompts),
            reward_bytes=self.rewards.model_bytes,
        )
        self._describe(eval_tokens)

    def _describe(self, eval_tokens: int) -> None:
        weights = [f"{reward.name} (weight {reward.weight:g})" for reward in self.rewards.rewards]
        say(f"Rewards: {', '.join(weights) or 'none'}.")
        if self.held_out:
            names = [reward.name for reward in self.rewards.rewards]
            size = f"{len({*map(problem, self.held_out)}):,} prompts in {len(self.held_out):,} rows"
            scoring = f"reward {', '.join(names)}. pass@k counts scores of 1 or more from {names[0]}" if names else ""
            say(f"Evaluation: {size}, at most {eval_tokens} new tokens, {scoring or 'no reward'}.")
        self._form.show(self.train[0])

    def next_prompts(self, count: int) -> list[Prompt]:
        self.order.size = len(self.train)  # an old checkpoint may have restored another number of rows
        self._epoch = self.order.position / self.order.size
        return [self.train[i] for i in self.order.take(count)]

    def begin(self, episodes: list[Episode]) -> list[Episode]:
        """Create and reset an environment instance for each episode. `reset` may add text to the prompt."""
        if self.environment:
            self.environment.begin(episodes, self._form)
        return episodes

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Record the turn just sampled, and run tools or the environment. Returns the episodes that continue."""
        if self.environment:
            return self.environment.respond(episodes)
        for episode in episodes:
            episode.turns.append(self.tokenizer.read_turn(episode))
        return []

    def score(self, episodes: Sequence[Episode], step: int) -> None:
        """Each held-out set gets its own calls, so that what a reward passes to `log_metric` is about that set."""
        for _, members in groupby(episodes, key=lambda episode: episode.prompt.held_out):
            self.rewards.score(list(members), step, self.steps, self._epoch)


def new_episodes(prompts: Sequence[Prompt], group_size: int, seed: tuple[int, ...]) -> list[Episode]:
    """This rank's share of the groups. An episode's seed depends on its index in the step, and not on the rank."""
    mine = ranks.share(list(enumerate(prompts)))
    return [Episode(prompt, (*seed, p, g)) for p, prompt in mine for g in range(group_size)]
