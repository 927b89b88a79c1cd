"""Multi-turn episodes: a user's function answers each of the policy's turns."""

import copy
from collections.abc import Sequence
from functools import partial

from common.chat.messages import as_content, as_messages
from common.chat.tokenizer import Tokenizer
from common.chat.user_code import call_all, load_function
from common.episodes import Episode
from common.errors import located, require


class Environment:
    """Wraps `function(messages, row)`, which returns the next messages, or None to end the episode."""

    def __init__(self, spec: str, tokenizer: Tokenizer, max_turns: int, max_new_tokens: int) -> None:
        require(tokenizer.source.kind != "encoder-decoder", "--env does not work with an encoder-decoder model.")
        self.name, self.function = f"The environment {spec}", load_function(spec)
        self.tokenizer, self.max_turns, self.max_new_tokens = tokenizer, max_turns, max_new_tokens

    def respond(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Add the environment's answer to each finished turn. Returns the episodes that go on."""
        waiting = [
            e for e in episodes if e.finished and sum(m["role"] == "assistant" for m in e.turns) < self.max_turns
        ]
        inputs = [copy.deepcopy((as_messages(e.prompt.content) + e.turns, e.prompt.columns)) for e in waiting]
        going = []
        for episode, result in zip(
            waiting, call_all([(self.name, partial(self.function, *x)) for x in inputs]), strict=True
        ):
            if result is None:
                continue
            with located(f"{self.name} returned something wrong"):
                messages = as_messages(as_content([result] if isinstance(result, dict) else result))
                valid = messages and all(m["role"] != "assistant" and isinstance(m["content"], str) for m in messages)
                require(valid, "return None, or text messages that are not the assistant's")
                ids = self.tokenizer.between_turns(episode, messages)
            episode.finished = False
            if len(episode.sequence) + len(ids) + self.max_new_tokens <= self.tokenizer.source.context:
                episode.extend(ids, chosen=False)
                episode.turns += messages
                episode.turn_start = len(episode.ids)
                going.append(episode)
        return going
