"""Load groups of scored completions for offline training, from any supported data format."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from common.chat.messages import as_messages, from_json
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data.builtin_tasks import TASKS
from common.data.columns import PROMPT_COLUMNS, Columns, cell, first_present
from common.data.held_out import load_splits
from common.data.prompts import Order, PromptFormat, Tally
from common.data.readers import Row
from common.data.scored import parse, score_of
from common.episodes import Episode, Message, Prompt
from common.errors import brief, located, require

Group = list[Episode]
Content = str | list[Message]
EMPTY_REPLY = as_messages("", "assistant")
SHAPES = {"completions": "scored groups", "chosen": "preference pairs", "completion": "flat scored rows"}
COLUMNS = (*SHAPES, "rewards", "rejected", "reward", "score", "label", "score_chosen", "score_rejected", "finished")


def _stored_ids(row: Row, turns: list[list[Message]], tokenizer: Tokenizer) -> list[list[int]] | None:
    """The completions' ids, if the row has them and they are this tokenizer's."""
    prompt, rows = row.get("prompt_ids"), row.get("completion_ids")
    if not (prompt and isinstance(rows, list) and len(rows) == len(turns)):
        return None
    for ids in (prompt, *rows):
        if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < tokenizer.vocab_size for i in ids):
            return None
    if row.get("tokenizer"):
        return rows if row["tokenizer"] == tokenizer.fingerprint else None
    spelled = [[{"role": "assistant", "content": tokenizer.decode(ids)}] for ids in rows]
    return rows if spelled == turns else None


def _encode_turns(episode: Episode, tokenizer: Tokenizer) -> None:
    """Tokenize each completion as it would have been sampled, with only the earlier turns as its context."""
    turns, episode.turns = episode.turns, []
    replies = [i for i, message in enumerate(turns) if message["role"] == "assistant"]
    several = len(replies) > 1 and tokenizer.source.kind == "encoder-decoder"
    require(not several, "conversations of several turns do not work with an encoder-decoder model")
    for i in replies:
        if episode.ids:
            episode.extend(tokenizer.between_turns(episode, turns[len(episode.turns) : i]), chosen=False)
        episode.turns = turns[:i]
        episode.extend(tokenizer.encode_reply(turns[i], episode.finished or i != replies[-1], episode), chosen=True)
        episode.turns = turns[: i + 1]
    episode.turns = turns


def _per_completion(row: Row, name: str, default: list[Any]) -> list[Any]:
    values = from_json(cell(row, name, None))
    if values is None:
        return default
    values = values if isinstance(values, list) else [values]
    require(len(values) == len(default), f"{name} must have one entry for each completion")
    return values


def _encode(group: Group, prompt: Prompt, tokenizer: Tokenizer, limit: int) -> Group:
    """Give each episode at most `limit` ids. Returns the episodes that have a score and some ids."""
    row = prompt.columns
    if stored := _stored_ids(row, [episode.turns for episode in group], tokenizer):
        prompt.ids = row["prompt_ids"]
        masks = _per_completion(row, "completion_masks", [[1] * len(ids) for ids in stored])
        for episode, ids, mask in zip(group, stored, masks, strict=True):
            require(len(mask) == len(ids), "completion_masks must match completion_ids")
            episode.ids, episode.chosen = ids, [bool(bit) for bit in mask]
    elif any(episode.turns != EMPTY_REPLY for episode in group):  # a spreadsheet's totals row has empty completions
        for episode in group:
            _encode_turns(episode, tokenizer)
    for episode in group:
        episode.finished &= len(episode.ids) <= limit
        del episode.ids[limit:], episode.chosen[limit:]
        tokenizer.checked(episode.ids)
    return [episode for episode in group if episode.length and not math.isnan(episode.reward)]


def _remove_repeated_prompts(written: Sequence[Episode], tokenizer: Tokenizer) -> None:
    """Some files store the whole text in each completion. One completion may echo its prompt, but not all of them.

    `written` has the completions that were given as text. A chat model may be meant to repeat its prompt.
    """
    texts = [(episode.prompt.content, episode.text) for episode in written]
    if texts and all(isinstance(prompt, str) and prompt and text.startswith(prompt) for prompt, text in texts):
        cause = (
            f"every completion begins with its prompt, as {brief(texts[0][1], 60)} does, which is ambiguous in a chat"
        )
        fix = (
            'Remove the prompt from them or, to train on it too, write each as [{"role": "assistant", "content": ...}]'
        )
        require(not tokenizer.templated, f"{cause}. {fix}")
        for episode, (prompt, text) in zip(written, texts, strict=True):
            episode.turns = as_messages(text[len(prompt) :], "assistant")


def load_groups(
    source: str, form: PromptFormat, max_new_tokens: int, held_out: bool = False, keep_constant: bool = True
) -> list[Group]:
    """Without `keep_constant`, a training group whose rewards are all equal is dropped."""
    where, first, rows = form.rows(source, held_out, COLUMNS)
    with located(where):
        shape = first_present(first, tuple(SHAPES)) or ""
        needed = "completions and rewards, chosen and rejected, or completion and reward"
        require(shape, f"gpo.py needs the columns {needed}. The columns are {brief(list(first))}")
        asked = [name for name in PROMPT_COLUMNS if name != "text"]  # a pair's `text` may be one whole side
        has_prompt = shape != "chosen" or form.prompt or first_present(first, asked)
        columns = Columns(first, form.prompt, form.answer_column, form.tokenizer.templated) if has_prompt else None

    # Each row is a group, except that flat rows with the same prompt, images and settings share one.
    prompts: dict[object, tuple[str, Prompt]] = {}
    episodes: dict[int, Group] = defaultdict(list)  # by the `id` of their prompt
    as_text = []
    for where, row in rows:
        with located(where):
            content, completions, scores = parse(row, shape, columns, form.tokenizer.templated)
            images = cell(row, "image", None), cell(row, "images", None)
            key = repr((content, images, form.settings(row))) if shape == "completion" else where
            _, prompt = prompts.setdefault(key, (where, Prompt((), content, row)))
            finished = _per_completion(row, "finished", [True] * len(scores))
            for reply, score, ended in zip(completions, scores, finished, strict=True):
                turns = as_messages(reply, "assistant")
                episodes[id(prompt)].append(Episode(prompt, turns=turns, reward=score, finished=bool(score_of(ended))))
                if reply and isinstance(reply, str):
                    as_text.append(episodes[id(prompt)][-1])

    if "prompt_ids" not in first:
        with located(source):
            _remove_repeated_prompts(as_text, form.tokenizer)
    model = form.tokenizer.source
    tally = Tally(source, held_out)
    ours = source in TASKS or "prompt_ids" in first  # a built-in task, or saved rollouts
    used = [*COLUMNS, *(columns.used if columns else ())]
    unused = "" if ours else form.unused((prompt.columns for _, prompt in prompts.values()), used)
    groups = []
    left_out = 0
    for where, prompt in form.encode(source, iter(prompts.values()), tally, reply_tokens=1):
        with located(where):
            group = _encode(episodes[id(prompt)], prompt, form.tokenizer, max_new_tokens)
        left_out += len(episodes[id(prompt)]) - len(group)
        prompt.columns = {}
        if not group:
            tally.drop(where, "no completion has both text and a score")
        elif model.kind != "encoder-decoder" and max(len(episode.sequence) for episode in group) > model.context:
            tally.drop_too_long(where, f"prompt and completion exceed the model's context of {model.context}")
        elif held_out:
            groups.append(group)
        elif len({episode.reward for episode in group}) == 1 and not keep_constant:
            tally.drop(where, "one completion or equal rewards, which give no gradient without a KL term")
        elif len({episode.reward for episode in group}) > 1 and len({tuple(episode.ids) for episode in group}) == 1:
            tally.drop(where, f"the completions are the same in their first {max_new_tokens} tokens (--max-new-tokens)")
        else:
            groups.append(group)

    cut = sum(not episode.finished for group in groups for episode in group)
    summary = f"{SHAPES[shape]}, with {cut:,} completions truncated and {left_out:,} unscored or empty"
    tally.report(len(groups), "groups", summary + unused)
    return groups


class OfflineTask:
    """Groups to train on, in a new order each epoch, and groups to evaluate on. The keywords are the flags."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        dataset: Sequence[str],
        prompt: str | None = None,
        system_prompt: str | None = None,
        max_prompt_tokens: int = 1024,
        max_new_tokens: int = 1024,
        eval_dataset: Sequence[str] = (),
        eval_prompts: int | None = None,
        holdout: int = 0,
        seed: int = 0,
        keep_constant_groups: bool = False,
    ) -> None:
        form = PromptFormat(
            tokenizer,
            prompt=prompt,
            system_prompt=system_prompt,
            max_prompt_tokens=max_prompt_tokens,
            options=tokenizer.template_options,
        )

        def load(source: str, held_out: bool) -> list[Group]:
            return load_groups(source, form, max_new_tokens, held_out, keep_constant_groups)

        self.tokenizer = tokenizer
        self.train, self.held_out, self.fingerprint, self.coverage = load_splits(
            load, dataset, eval_dataset, eval_prompts, holdout
        )
        form.show(self.train[0][0].prompt)
        self.order = Order(len(self.train), seed)

        episodes = [episode for group in self.train + self.held_out for episode in group]
        self.sizes: dict[str, Any] = {  # for the policy's `Settings`
            "longest": max(len(episode.sequence) for episode in episodes),
            "longest_prompt": max(len(episode.prompt.ids) for episode in episodes),
            "images": any(episode.prompt.images for episode in episodes),
        }
        if all(len({episode.reward for episode in group}) == 1 for group in self.train):
            say("Warning: no group has two different rewards, so there is nothing to learn.")

    def next_groups(self, count: int) -> list[Group]:
        self.order.size = len(self.train)  # an old checkpoint may have restored another number of rows
        return [self.train[i] for i in self.order.take(count)]
