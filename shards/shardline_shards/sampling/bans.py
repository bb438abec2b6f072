"""Sequences of tokens that may not be generated.

A ban is decided from the sequence's own tokens at each position, so drafts, steps in flight and a
restart need no state.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.inputs.chunks import Points
from shardline_shards.inputs.slots import Slots


class Bans(NamedTuple):
    """One request's sequences, each as a last token and a prefix."""

    last_ids: Array  # [sequences]
    prefix_lengths: Array  # [sequences]
    prefix_ids: Array  # [tokens], end to end
    distances: Array  # [tokens]: how far each is before the end of its prefix

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        prefixes = [ids[:-1] for ids in sequences]
        return cls(
            np.array([ids[-1] for ids in sequences], np.int64),
            np.array(list(map(len, prefixes)), np.int64),
            np.array([id for ids in prefixes for id in ids], np.int32),
            np.array([n for ids in prefixes for n in reversed(range(len(ids)))], np.int64),
        )


def ban(
    hardware: Hardware,
    slots: Slots,
    logits: Tensor,
    points: Points,
    records: Array,
    bans: dict[int, Bans],
) -> None:
    """Overwrites `logits`. `bans` is by row."""
    last_ids, lengths, prefix_ids, distances = map(np.concatenate, zip(*bans.values(), strict=True))
    rows = np.repeat(list(bans), [len(each.last_ids) for each in bans.values()])  # [sequences]
    generated = points.positions[rows] + 1 - records["prompt_length"][rows]
    misses = hardware.upload((lengths > generated).astype(np.float32))  # the prompt does not count
    if len(prefix_ids):
        owners = np.arange(len(rows)).repeat(lengths)  # [tokens]
        positions = np.maximum(points.positions[rows[owners]] - distances, 0)
        found = slots.tokens_at(points.slots[rows[owners]], positions)
        differs = found != hardware.upload(prefix_ids)
        misses.index_add_(0, hardware.upload(owners), differs.float())
    cells = hardware.upload(rows * logits.shape[-1] + last_ids)
    biases = torch.zeros_like(misses).masked_fill_(misses == 0, -np.inf)
    logits.view(-1).index_add_(0, cells, biases)
