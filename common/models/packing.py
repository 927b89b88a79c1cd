"""Turn episodes into a model's inputs: one packed row on the fast path, padded rows on the plain one."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from common.episodes import Episode


@dataclass(eq=False)
class Batch:
    """One forward pass, over n chosen tokens. A filler has none."""

    episodes: Sequence[Episode]
    inputs: dict[str, Any]  # keyword arguments for the model
    predictors: Tensor  # [n] which of the flattened output positions predicts each chosen token
    targets: Tensor  # [n] the chosen tokens
    sampler_logps: Tensor  # [n] as the sampler saw them; empty for stored episodes
    index: Tensor  # [n] their places in the flat tensors over all chosen tokens of the step


@dataclass
class Tree:
    """Sequences merged into a prefix tree, in depth-first order."""

    ids: Tensor  # [T]
    positions: Tensor  # [T] each token's depth, which is its position in any sequence that holds it
    ends: Tensor  # [T] one past the last token that continues it
    paths: list[Tensor]  # for each sequence, where its tokens are


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = compress(count(), map(operator.ne, a, b))
    return next(differences, min(len(a), len(b)))


def merge(sequences: Sequence[list[int]]) -> Tree:
    ids: list[int] = []
    positions: list[int] = []
    ends = torch.zeros(sum(map(len, sequences)), dtype=torch.long)
    previous: list[int] = []
    path = ends[:0]
    paths = [path] * len(sequences)
    # In sorted order, no earlier sequence shares more with this one than the one just before it.
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[i]
        shared = shared_length(previous, sequence)
        path = torch.cat([path[:shared], len(ids) + torch.arange(len(sequence) - shared)])
        ids += sequence[shared:]
        positions += range(shared, len(sequence))
        ends[path] = len(ids)
        paths[i], previous = path, sequence
    return Tree(torch.tensor(ids), torch.tensor(positions), ends[: len(ids)], paths)


def chosen_positions(episode: Episode) -> Tensor:
    """Where the chosen tokens are among the tokens after the prompt."""
    return torch.tensor(episode.chosen).nonzero()[:, 0]


def pack(episodes: Sequence[Episode]) -> tuple[Tree, Tensor]:
    """One row and its predictors. An episode's last token predicts nothing, so it is left out."""
    tree = merge([episode.sequence[:-1] for episode in episodes])
    pairs = zip(tree.paths, episodes, strict=True)
    return tree, torch.cat([path[len(episode.prompt.ids) - 1 + chosen_positions(episode)] for path, episode in pairs])


def padded(rows: Sequence[Sequence[int]], left: bool = False, value: int = 0) -> tuple[Tensor, Tensor]:
    """Ids and attention mask. Lengths alone decide what is real, so the padding's id does not matter."""
    side: Any = "left" if left else "right"
    tensors = [torch.tensor(list(row)) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)
    return ids, torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in tensors], True, 0, side)


def pad(episodes: Sequence[Episode], decoder_start: int | None) -> tuple[dict[str, Tensor], Tensor]:
    """One row an episode, and the predictors. With `decoder_start`, the prompt goes to an encoder."""
    if decoder_start is None:
        ids, mask = padded([episode.sequence[:-1] for episode in episodes])
        inputs = {"input_ids": ids, "attention_mask": mask}
        offsets = [len(episode.prompt.ids) - 1 for episode in episodes]
    else:
        prompts, mask = padded([episode.prompt.ids for episode in episodes])
        ids, _ = padded([[decoder_start, *episode.ids[:-1]] for episode in episodes])
        inputs = {"input_ids": prompts, "attention_mask": mask, "decoder_input_ids": ids}
        offsets = [0] * len(episodes)
    starts = [row * ids.shape[1] + offset for row, offset in enumerate(offsets)]
    return inputs, torch.cat([start + chosen_positions(e) for start, e in zip(starts, episodes, strict=True)])
