"""What a run is evaluated on: named sets, a built-in task's own, and prompts taken out of the training data."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from common.console import say
from common.data.prompts import held_out_sources
from common.episodes import Prompt
from common.errors import require

Item = TypeVar("Item")  # a prompt, or a group


def set_names(sources: Sequence[str]) -> list[str]:
    """A file's stem or an id's last part, numbered if it is taken."""
    names: list[str] = []
    for number, source in enumerate(sources, 1):
        path = Path(source.removesuffix(".gz")).expanduser()
        name = path.stem if Path(source).expanduser().is_file() else Path(source.partition(":")[0]).name
        names.append(f"{name}_{number}" if name in names else name)
    return names


def _key(prompt: Prompt) -> bytes:
    """Rows that ask the same are one prompt, as text or as messages, and under any system message."""
    messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    asked = " ".join(str(message.get("content")) for message in messages if message["role"] != "system")
    return hashlib.sha256(ascii((asked.split(), prompt.images)).encode()).digest()


def split(
    train: list[Item],
    load: Callable[[str], list[Item]],
    prompt_of: Callable[[Item], Prompt],
    *,
    dataset: Sequence[str],
    eval_dataset: Sequence[str],
    eval_prompts: int | None,
    holdout: int,
    check_overlap: bool = True,
) -> tuple[list[Item], list[Item]]:
    """What is left to train on, and the held-out items, whose prompts are given their set's name."""
    sources = eval_dataset if holdout else held_out_sources(dataset, eval_dataset)
    sets = [load(source) for source in sources]
    if holdout:
        keys = [_key(prompt_of(item)) for item in train]
        firsts = dict(zip(reversed(keys), reversed(train), strict=True))
        cause = f"--holdout {holdout} leaves nothing to train on: the data has {len(firsts):,} distinct prompts."
        require(holdout < len(firsts), cause)
        chosen = dict.fromkeys(sorted(firsts)[:holdout])  # by hash, so that no seed or other row reshuffles them
        sets.append([firsts[key] for key in chosen])
        train = [item for item, key in zip(train, keys, strict=True) if key not in chosen]
    held_out = []
    for name, items in zip(set_names([*sources, "holdout"]), sets, strict=False):
        for item in items[:eval_prompts]:
            prompt_of(item).held_out = name
            held_out.append(item)
    if eval_dataset and check_overlap:
        seen = {_key(prompt_of(item)) for item in train}
        if leaked := sum(_key(prompt_of(item)) in seen for item in held_out):
            say(f"Warning: {leaked:,} of the {len(held_out):,} held-out prompts are in the training data too.")
    return train, held_out
