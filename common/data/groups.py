"""Load groups of scored completions for offline training, from any of the shapes in which they come."""

import math
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data.columns import PROMPT_COLUMNS, Columns, as_content, as_messages, cell, first_present, from_json
from common.data.prompts import Order, PromptFormat, Tally, fingerprint, held_out_sources, located
from common.data.readers import Row
from common.episodes import Episode, Message, Prompt
from common.errors import UserError, brief, require

Group = list[Episode]
Content = str | list[Message]
SHAPES = {"completions": "scored groups", "chosen": "preference pairs", "completion": "flat scored rows"}
COLUMNS = (*SHAPES, "rewards", "rejected", "reward", "score", "label")


def _score(value: Any) -> float:
    if isinstance(value, str):
        value = {"true": 1, "false": 0, "": None}.get(value.strip().casefold(), value)
    try:
        score = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"a reward must be a number, true or false, not {brief(value, 80)}") from None
    require(not math.isinf(score), "a reward is infinite")
    return score


def _shared_start(a: Content, b: Content) -> Content:
    """The prompt of a pair that has no prompt column."""
    if isinstance(a, str) and isinstance(b, str):
        shared = commonprefix([a, b])
        # Back to before the last space, which tokenizers join to the word that follows.
        return shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    require(isinstance(a, list) and isinstance(b, list), "chosen and rejected must both be text, or both be messages")
    size = next((i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b)) - 1)
    return a[:size]


def _without_prompt(completion: Content, prompt: Content) -> Content:
    """Many data sets repeat the prompt's messages at the start of each completion."""
    if isinstance(completion, str):
        return completion
    start = as_messages(prompt)
    if completion[: len(start)] == start:
        return completion[len(start) :]
    return completion[next((i for i, m in enumerate(completion) if m["role"] == "assistant"), len(completion)) :]


def _parse(row: Row, shape: str, columns: Columns | None) -> tuple[Content, list[Content], list[float]]:
    if shape == "completions":
        completions, scores = from_json(cell(row, "completions")), from_json(cell(row, "rewards"))
        matching = isinstance(completions, list) and isinstance(scores, list) and len(completions) == len(scores)
        require(matching, "completions and rewards must be lists of the same length")
    elif shape == "chosen":
        completions = [cell(row, "chosen"), cell(row, "rejected")]
        scores = [cell(row, "score_chosen", None), cell(row, "score_rejected", None)]
        scores = [1, 0] if None in scores or "" in scores else scores
    else:
        completions = [cell(row, "completion")]
        scores = [cell(row, first_present(row, ("reward", "score", "label")) or "reward")]
    contents = [as_content(completion) for completion in completions]
    if columns:
        prompt = columns.read(row)[0]
        contents = [_without_prompt(content, prompt) for content in contents]
    else:
        prompt = _shared_start(*contents)
        require(
            prompt,
            f'the pair shares no start to serve as its prompt. Name one of {brief(list(row))} as --prompt "{{column}}"',
        )
        contents = [content[len(prompt) :] for content in contents]
    return prompt, contents, [_score(score) for score in scores]


def _stored_ids(row: Row, turns: list[list[Message]], tokenizer: Tokenizer) -> list[list[int]] | None:
    """The completions' ids, if the row has them and they are this tokenizer's."""
    prompt, rows = row.get("prompt_ids"), row.get("completion_ids")
    if not (prompt and isinstance(rows, list) and len(rows) == len(turns)):
        return None
    size = getattr(tokenizer.source.text_config, "vocab_size", len(tokenizer.inner))
    if not all(isinstance(ids, list) and all(type(i) is int and 0 <= i < size for i in ids) for ids in (prompt, *rows)):
        return None
    if row.get("tokenizer"):
        return rows if row["tokenizer"] == tokenizer.fingerprint else None
    spelled = [[{"role": "assistant", "content": tokenizer.decode(ids)}] for ids in rows]
    return rows if spelled == turns else None


def _encode_turns(episode: Episode, tokenizer: Tokenizer) -> None:
    waiting: list[Message] = []
    replies = [i for i, message in enumerate(episode.turns) if message["role"] == "assistant"]
    several = len(replies) > 1 and tokenizer.source.kind == "encoder-decoder"
    require(not several, "conversations of several turns do not work with an encoder-decoder model")
    for i, message in enumerate(episode.turns):
        if i not in replies:
            waiting.append(message)
            continue
        if episode.ids and waiting:
            episode.extend(tokenizer.between_turns(episode, waiting), chosen=False)
        episode.extend(tokenizer.encode_reply(message, episode.finished or i != replies[-1]), chosen=True)
        waiting = []


def _per_completion(row: Row, name: str, default: list[Any]) -> list[Any]:
    values = from_json(cell(row, name, None))
    values = default if values is None else values if isinstance(values, list) else [values]
    require(len(values) == len(default), f"{name} must have one entry for each completion")
    return values


def _group(prompt: Prompt, contents: list[Content], scores: list[float], tokenizer: Tokenizer, limit: int) -> Group:
    row, turns = prompt.columns, [as_messages(content, "assistant") for content in contents]
    finished = _per_completion(row, "finished", [True] * len(scores))
    group = [
        Episode(prompt, turns=t, reward=s, finished=bool(_score(f)))
        for t, s, f in zip(turns, scores, finished, strict=True)
    ]
    stored = _stored_ids(row, turns, tokenizer)
    if stored:
        prompt.ids = row["prompt_ids"]
        masks = _per_completion(row, "completion_masks", [[1] * len(ids) for ids in stored])
    for i, episode in enumerate(group):
        if stored:
            require(len(masks[i]) == len(stored[i]), "completion_masks must match completion_ids")
            episode.ids, episode.chosen = stored[i], [bool(bit) for bit in masks[i]]
        else:
            _encode_turns(episode, tokenizer)
        episode.finished &= len(episode.ids) <= limit
        del episode.ids[limit:], episode.chosen[limit:]
    return [episode for episode in group if episode.length and not math.isnan(episode.reward)]


def load_groups(source: str, form: PromptFormat, max_new_tokens: int, held_out: bool = False) -> list[Group]:
    where, first, rows = form.rows(source, held_out, COLUMNS)
    with located(where):
        shape = first_present(first, tuple(SHAPES)) or ""
        needed = "completions and rewards, chosen and rejected, or completion and reward"
        require(shape, f"gpo.py needs the columns {needed}. The columns are {brief(list(first))}")
        explicit = shape != "chosen" or form.prompt or first_present(first, PROMPT_COLUMNS[:4])
        columns = Columns(first, form.prompt, None) if explicit else None
    parsed: dict[object, tuple[str, Prompt, list[Content], list[float]]] = {}
    for number, (where, row) in enumerate(rows):
        with located(where):
            content, completions, scores = _parse(row, shape, columns)
        key = repr((content, cell(row, "image", None), cell(row, "images", None))) if shape == "completion" else number
        _, prompt, all_completions, all_scores = parsed.setdefault(key, (where, Prompt((), content, dict(row)), [], []))
        all_completions += completions
        all_scores += scores
        if shape == "completion":
            flags = prompt.columns["finished"] if len(all_scores) > 1 else []
            prompt.columns["finished"] = [*flags, row.get("finished", True)]
    scored = {id(prompt): (completions, scores) for _, prompt, completions, scores in parsed.values()}
    prompts: Iterator[tuple[str, Prompt]] = ((where, prompt) for where, prompt, _, _ in parsed.values())
    tally, groups, left_out = Tally(source + " (held out)" * held_out), [], 0
    model = form.tokenizer.source
    for where, prompt in form.encode(source, prompts, tally, reply_tokens=1):
        with located(where):
            group = _group(prompt, *scored[id(prompt)], form.tokenizer, max_new_tokens)
        left_out += len(scored[id(prompt)][1]) - len(group)
        prompt.columns = {}
        if not group:
            tally.drop(where, "no scored completion")
        elif model.kind != "encoder-decoder" and max(len(e.sequence) for e in group) > model.context:
            tally.drop(where, f"prompt and completion are past the model's context of {model.context}")
        else:
            groups.append(group)
    cut = sum(not episode.finished for group in groups for episode in group)
    tally.report(
        len(groups), "groups", f"{SHAPES[shape]}, with {cut:,} completions cut and {left_out:,} unscored or empty"
    )
    return groups


class OfflineTask:
    """Groups to train on, in a new order each epoch, and groups to evaluate on."""

    def __init__(
        self,
        form: PromptFormat,
        *,
        dataset: Sequence[str],
        eval_dataset: Sequence[str] = (),
        eval_prompts: int | None = None,
        max_new_tokens: int = 1024,
        seed: int = 0,
    ) -> None:
        self.tokenizer = form.tokenizer
        self.train = [group for source in dataset for group in load_groups(source, form, max_new_tokens)]
        sources = held_out_sources(dataset, eval_dataset)
        self.held_out = [group for source in sources for group in load_groups(source, form, max_new_tokens, True)][
            :eval_prompts
        ]
        form.show(self.train[0][0].prompt)
        self.order = Order(len(self.train), seed)
        self.longest_prompt = max(len(group[0].prompt.ids) for group in self.train + self.held_out)
        self.longest = max(len(e.prompt.ids) + len(e.ids) for group in self.train + self.held_out for e in group)
        self.fingerprint = fingerprint(self.train, lambda g: [(e.sequence, e.chosen, e.reward) for e in g])
        if all(len({episode.reward for episode in group}) == 1 for group in self.train):
            say("Warning: no group has two different rewards, so there is nothing to learn.")

    def next_groups(self, count: int) -> list[Group]:
        return [self.train[i] for i in self.order.take(count)]
