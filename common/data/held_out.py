"""Load a task's data, and split it into training data and held-out data."""

import hashlib
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from common.chat.messages import as_messages
from common.console import say
from common.data.prompts import fingerprint, held_out_sources
from common.episodes import Episode, Prompt
from common.errors import require

Item = TypeVar("Item", bound=Prompt | list[Episode])  # a prompt for the online scripts, a group of episodes for gpo.py
WHOLE_QUESTION = "question"  # in a demonstration's `notes`: the prompt that an online script makes of the same row


def _set_names(sources: Sequence[str]) -> list[str]:
    """Name each set by its file's stem or its hub id's last part. A repeated name gets a number."""
    names: list[str] = []
    for number, source in enumerate(sources, 1):
        path = Path(source.removesuffix(".gz")).expanduser()
        name = path.stem if Path(source).expanduser().is_file() else Path(source.partition(":")[0]).name
        names.append(f"{name}_{number}" if name in names else name)
    return names


def _prompt(item: Item) -> Prompt:
    return item if isinstance(item, Prompt) else item[0].prompt


def _key(item: Item) -> bytes:
    """A hash of the question. It ignores system messages, spacing, and whether the prompt is text or messages."""
    prompt = _prompt(item)
    content = prompt.content if isinstance(item, Prompt) else item[0].notes.get(WHOLE_QUESTION, prompt.content)
    asked = " ".join(str(m.get("content")) for m in as_messages(content) if m["role"] != "system")
    return hashlib.sha256(ascii((asked.split(), prompt.images)).encode()).digest()


def problem(prompt: Prompt) -> object:
    """Held-out rows with the same key are samples of one prompt. Without a gold answer, all columns count."""
    return prompt.held_out, *prompt.ids, *prompt.images, prompt.gold or repr(prompt.columns)


def _contents(item: Item) -> object:
    """What must be the same when a run resumes."""
    if isinstance(item, Prompt):
        return list(item.ids), item.gold, item.columns
    return [(episode.sequence, episode.chosen, episode.reward) for episode in item]


def load_splits(
    load: Callable[[str, bool], list[Item]],
    dataset: Sequence[str],
    eval_dataset: Sequence[str],
    eval_prompts: int | None,
    holdout: int,
    check_overlap: bool = True,
) -> tuple[list[Item], list[Item], str, str]:
    """The training items, the held-out items, the training items' fingerprint, and what an evaluation covers.

    `load(source, held_out)` reads one source. Each held-out prompt is given the name of its set. In the last
    result, which is empty without held-out data, `{rows}` stands for the number of rows that an evaluation scored.
    """
    require(dataset, "--dataset needs at least one source.")

    def load_all(sources: Sequence[str], held_out: bool) -> list[list[Item]]:
        loaded = [load(source, held_out) for source in sources]
        for name, items in zip(_set_names(sources), loaded, strict=True):
            for item in items:
                _prompt(item).source = name
        return loaded

    train = [item for items in load_all(dataset, False) for item in items]
    sources = eval_dataset if holdout else held_out_sources(dataset, eval_dataset)
    sets = load_all(sources, True)
    if holdout:
        keys = [*map(_key, train)]
        firsts = dict(zip(reversed(keys), reversed(train), strict=True))
        cause = f"--holdout {holdout} leaves nothing to train on: the data has {len(firsts):,} distinct prompts."
        require(holdout < len(firsts), cause)
        chosen = dict.fromkeys(sorted(firsts)[:holdout])  # by hash, so the choice does not depend on the seed
        sets.append([firsts[key] for key in chosen])
        train = [item for item, key in zip(train, keys, strict=True) if key not in chosen]
    held_out = []
    for name, items in zip(_set_names([*sources, "holdout"]), sets, strict=False):
        # Many files are sorted, so their first rows would not be representative.
        for number in sorted(random.Random(0).sample(range(len(items)), min(eval_prompts or len(items), len(items)))):
            _prompt(items[number]).held_out = name
            held_out.append(items[number])
    coverage = f"The evaluation covers {{rows}} of the {sum(map(len, sets)):,} usable rows of its data."
    if eval_dataset and check_overlap:
        seen = {*map(_key, train)}
        leaked = sum(_key(item) in seen for item in held_out)
        coverage += f" {leaked:,} of its {len(held_out):,} prompts are in the training data too."
        if leaked:
            say(f"Warning: {leaked:,} of the {len(held_out):,} held-out prompts are in the training data too.")
    return train, held_out, fingerprint(train, _contents), coverage if held_out else ""
