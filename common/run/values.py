"""Store the values that a run carries so that they return as they were, or refuse them."""

import array
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from common import ranks
from common.episodes import Episode, Prompt
from common.errors import UserError

# Beside what torch's own safe loader builds. A prompt's ids are an array.
SAFE_TYPES: list[Any] = [Episode, Prompt, array.array, array._array_reconstructor]  # type: ignore[attr-defined]


def survives_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(survives_json, value))
    return value is None or type(value) in (bool, int, str) or isinstance(value, float)


def load(file: Path | io.BytesIO) -> Any:
    """Runs no code from the file. Rank 0 wrote it, so what was on its GPU goes to this rank's."""
    with torch.serialization.safe_globals(SAFE_TYPES):
        return torch.load(file, map_location={"cuda:0": str(ranks.device())}, weights_only=True)


def check_storable(what: str, value: Any) -> None:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        load(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, TypeError, AttributeError):
        kinds = "numbers, text, tensors and episodes, in lists, tuples, sets and dicts"
        raise UserError(f"A checkpoint cannot hold {what}, a {type(value).__name__}. It takes {kinds}.") from None
