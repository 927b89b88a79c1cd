"""Load groups of scored completions, or of demonstrations, for offline training."""

import math
from collections.abc import Sequence
from typing import Any

from common import parts
from common.chat.messages import as_messages, from_json
from common.chat.tokenizer import Tokenizer
from common.console import say
from common.data.columns import PROMPT_COLUMNS, Columns, cell, first_present
from common.data.held_out import Items, load_splits
from common.data.prompts import Order, PromptFormat, Tally, new_prompt
from common.data.readers import Row
from common.episodes import Episode, Message, Prompt
from common.errors import brief, located, require
from common.extras.offline.demonstrations import best_completions, choose_answer, demonstration
from common.extras.offline.replies import encode_reply
from common.extras.offline.scored import SCORES, parse, score_of
from common.extras.turns import between_turns
from common.models.settings import Sizes

Group = list[Episode]
Read = tuple[list[tuple[str, Prompt, Group]], list[Episode]]  # the groups, and the completions that were given as text
WHOLE_QUESTION = "question"  # in a demonstration's `notes`: the prompt that an online script makes of the same row
GROUPS = Items(
    prompt=lambda group: group[0].prompt,
    question=lambda group: group[0].notes.get(WHOLE_QUESTION, group[0].prompt.content),
    contents=lambda group: [(episode.sequence, episode.chosen, episode.reward) for episode in group],
)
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
            episode.extend(between_turns(tokenizer, episode, turns[len(episode.turns) : i]), chosen=False)
        episode.turns = turns[:i]
        episode.extend(encode_reply(tokenizer, turns[i], episode.finished or i != replies[-1], episode), chosen=True)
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
    """Give each episode at most `limit` ids. Returns the episodes that have some ids."""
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
    return [episode for episode in group if episode.length]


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


def _read_scored(rows: Sequence[tuple[str, Row]], shape: str, columns: Columns, form: PromptFormat) -> Read:
    """Each row is a group, except that flat rows with the same prompt, images and settings share one."""
    groups: dict[object, tuple[str, Prompt, Group]] = {}
    as_text = []
    for number, (where, row) in enumerate(rows, 1):
        with located(where):
            content, completions, scores = parse(row, shape, columns)
            images = cell(row, "image", None), cell(row, "images", None)
            key = repr((content, images, form.settings(row))) if shape == "completion" else where
            _, prompt, group = groups.setdefault(key, (where, new_prompt(content, row, number), []))
            finished = _per_completion(row, "finished", [True] * len(scores))
            for reply, score, ended in zip(completions, scores, finished, strict=True):
                turns = as_messages(reply, "assistant")
                group.append(Episode(prompt, turns=turns, reward=score, finished=bool(score_of(ended))))
                as_text += group[-1:] if reply and isinstance(reply, str) else []
    return [*groups.values()], as_text


def _read_demonstrations(rows: Sequence[tuple[str, Row]], columns: Columns) -> Read:
    """Each row is a group of one completion, which has no score."""
    groups, as_text = [], []
    for number, (where, row) in enumerate(rows, 1):
        with located(where):
            question, content, reply = demonstration(row, columns)
        prompt = new_prompt(content, row, number)
        episode = Episode(
            prompt, turns=as_messages(reply, "assistant"), finished=True, notes={WHOLE_QUESTION: question}
        )
        groups.append((where, prompt, [episode]))
        as_text += [episode] if reply and isinstance(reply, str) else []
    return groups, as_text


def load_groups(
    source: str,
    form: PromptFormat,
    max_new_tokens: int,
    held_out: bool = False,
    keep_constant: bool = True,
    demonstrations: bool = False,
) -> list[Group]:
    """Without `keep_constant`, a training group whose rewards are all equal is dropped.

    With `demonstrations`, rows need no scores. If they have some, only the best completions are kept, without theirs.
    """
    rows = form.rows(source, held_out, COLUMNS)
    where, first = rows[0]
    with located(where):
        shape = first_present(first, tuple(SHAPES)) or ""
        has_scores = first_present(first, SCORES) if shape == "completion" else shape
        scored = not demonstrations or bool(has_scores and not form.answer_column)
        needed = "completions and rewards, chosen and rejected, or completion and reward"
        cause = f"gpo.py needs the columns {needed}. The columns are {brief(list(first))}"
        require(shape or not scored, f"{cause}. To fine-tune on answers, pass --loss-type sft")
        asked = [name for name in PROMPT_COLUMNS if name != "text"]  # a pair's `text` may be one whole side
        has_prompt = shape != "chosen" or not scored or form.prompt or first_present(first, asked)
        columns = form.columns(rows, optional=not has_prompt)
        if not scored:
            choose_answer(first, columns, named=form.answer_column or shape)
    if not scored:
        columns.study(rows)
        read, as_text = _read_demonstrations(rows, columns)
        kind = f"demonstrations from {columns.answer or 'the messages'}"
    else:
        (read, as_text), kind = _read_scored(rows, shape, columns, form), SHAPES[shape]
    if "prompt_ids" not in first:
        with located(source):
            _remove_repeated_prompts(as_text, form.tokenizer)

    episodes = {id(prompt): group for _, prompt, group in read}
    rewards = [episode.reward for group in episodes.values() for episode in group if not math.isnan(episode.reward)]
    lowest, highest = min(rewards, default=1), max(rewards, default=1)
    has_best = not demonstrations or highest > 0 or highest > lowest
    require(has_best, f"{source}: every completion has the reward {highest:g}, so none is one to imitate.")
    model = form.tokenizer.source
    tally = Tally(source, held_out)
    ours = source in parts.BUILT_IN_TASKS or "prompt_ids" in first  # a built-in task, or saved rollouts
    used = [*COLUMNS, *(columns.used if has_prompt else ())]
    unused = "" if ours else form.unused((prompt.columns for _, prompt, _ in read), used)
    groups = []
    left_out = 0
    for where, prompt in form.encode(source, (entry[:2] for entry in read), tally, reply_tokens=1):
        with located(where):
            group = _encode(episodes[id(prompt)], prompt, form.tokenizer, max_new_tokens)
        group = [e for e in group if (not math.isnan(e.reward) if scored else e.turns != EMPTY_REPLY)]
        left_out += len(episodes[id(prompt)]) - len(group)
        prompt.columns = {}
        if not group:
            tally.drop(where, "no completion has both text and a score" if scored else "empty answer")
        elif scored and demonstrations and not (group := best_completions(group, highest)):
            tally.drop(where, "equal rewards, below the highest in the data")
        elif model.kind != "encoder-decoder" and max(len(episode.sequence) for episode in group) > model.context:
            tally.drop_too_long(where, f"prompt and completion exceed the model's context of {model.context}")
        elif held_out or demonstrations:
            groups.append(group)
        elif len({episode.reward for episode in group}) == 1 and not keep_constant:
            tally.drop(where, "one completion or equal rewards, which give no gradient without a KL term")
        elif len({episode.reward for episode in group}) > 1 and len({tuple(episode.ids) for episode in group}) == 1:
            tally.drop(where, f"the completions are the same in their first {max_new_tokens} tokens (--max-new-tokens)")
        else:
            groups.append(group)

    cut = sum(not episode.finished for group in groups for episode in group)
    summary = f"{kind}, with {cut:,} completions truncated and {left_out:,} unscored or empty"
    if scored and demonstrations:
        summary = f"the best completions of {summary}"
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
        answer_column: str | None = None,
        max_prompt_tokens: int = 1024,
        max_new_tokens: int = 1024,
        eval_dataset: Sequence[str] = (),
        eval_prompts: int | None = None,
        holdout: int = 0,
        seed: int = 0,
        keep_constant_groups: bool = False,
        demonstrations: bool = False,  # for fine-tuning: the completions to imitate, without rewards
    ) -> None:
        form = PromptFormat(
            tokenizer,
            prompt=prompt,
            system_prompt=system_prompt,
            answer_column=answer_column,
            max_prompt_tokens=max_prompt_tokens,
            options=tokenizer.template_options,
        )

        def load(source: str, held_out: bool) -> list[Group]:
            return load_groups(source, form, max_new_tokens, held_out, keep_constant_groups, demonstrations)

        self.tokenizer = tokenizer
        self.train, self.held_out, self.fingerprint, self.coverage = load_splits(
            load, dataset, eval_dataset, eval_prompts, holdout, kind=GROUPS
        )
        form.show(self.train[0][0].prompt)
        self.order = Order(len(self.train), seed)

        episodes = [episode for group in self.train + self.held_out for episode in group]
        self.sizes = Sizes(
            longest=max(len(episode.sequence) for episode in episodes),
            longest_prompt=max(len(episode.prompt.ids) for episode in episodes),
            many_turns=False,
            images=any(episode.prompt.images for episode in episodes),
            reward_bytes=0,
        )
        if not demonstrations and all(len({episode.reward for episode in group}) == 1 for group in self.train):
            say("Warning: no group has two different rewards, so there is nothing to learn.")

    def next_groups(self, count: int) -> list[Group]:
        self.order.size = len(self.train)  # an old checkpoint may have restored another number of rows
        return [self.train[i] for i in self.order.take(count)]
