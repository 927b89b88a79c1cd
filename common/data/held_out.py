"""Load a task's data, and split it into training data and held-out data."""

import hashlib
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from common.chat.messages import as_messages
from common.console import say
from common.data.prompts import fingerprint, held_out_sources
from common.episodes import Message, Prompt
from common.errors import require

Item = TypeVar("Item")


class Items(NamedTuple):
    """How to read what a task trains on. The defaults are for prompts, and gpo.py has groups."""

    prompt: Callable[[Any], Prompt] = lambda prompt: prompt
    question: Callable[[Any], str | list[Message]] = lambda prompt: (
        prompt.content
    )  # what a held-out item must not share
    contents: Callable[[Any], object] = lambda x: (list(x.ids), x.gold, x.columns)  # what must be the same on a resume


PROMPTS = Items()


def _set_names(sources: Sequence[str]) -> list[str]:
    """Name each set by its file's stem or its hub id's last part. A repeated name gets a number."""
    names: list[str] = []
    for number, source in enumerate(sources, 1):
        path = Path(source.removesuffix(".gz")).expanduser()
        name = path.stem if Path(source).expanduser().is_file() else Path(source.partition(":")[0]).name
        names.append(f"{name}_{number}" if name in names else name)
    return names


def _key(item: Any, kind: Items) -> bytes:
    """A hash of the question. It ignores system messages, spacing, and whether the prompt is text or messages."""
    asked = " ".join(str(m.get("content")) for m in as_messages(kind.question(item)) if m["role"] != "system")
    return hashlib.sha256(ascii((asked.split(), kind.prompt(item).images)).encode()).digest()


def problem(prompt: Prompt) -> object:
    """Held-out rows with the same key are samples of one prompt. Without a gold answer, all columns count."""
    return prompt.held_out, *prompt.ids, *prompt.images, prompt.gold or repr(prompt.columns)


def load_splits(
    load: Callable[[str, bool], list[Item]],
    dataset: Sequence[str],
    eval_dataset: Sequence[str],
    eval_prompts: int | None,
    holdout: int,
    check_overlap: bool = True,
    kind: Items = PROMPTS,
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
                kind.prompt(item).source = name
        return loaded

    train = [item for items in load_all(dataset, False) for item in items]
    sources = eval_dataset if holdout else held_out_sources(dataset, eval_dataset)
    sets = load_all(sources, True)
    if holdout:
        keys = [_key(item, kind) for item in train]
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
            kind.prompt(items[number]).held_out = name
            held_out.append(items[number])
    coverage = f"The evaluation covers {{rows}} of the {sum(map(len, sets)):,} usable rows of its data."
    if eval_dataset and check_overlap:
        seen = {_key(item, kind) for item in train}
        leaked = sum(_key(item, kind) in seen for item in held_out)
        coverage += f" {leaked:,} of its {len(held_out):,} prompts are in the training data too."
        if leaked:
            say(f"Warning: {leaked:,} of the {len(held_out):,} held-out prompts are in the training data too.")
    return train, held_out, fingerprint(train, kind.contents), coverage if held_out else ""
