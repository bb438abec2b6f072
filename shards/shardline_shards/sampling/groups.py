"""The vocabulary in groups of neighbouring ids, so that most work is on one value a group."""

import math

import torch
from torch import Tensor

GROUP = 256


def padded(logits: Tensor) -> Tensor:
    """Whole groups: impossible tokens fill the last one."""
    missing = -logits.shape[-1] % GROUP
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits


def grouped(x: Tensor) -> Tensor:
    """[rows, groups, GROUP]"""
    return x.view(len(x), -1, GROUP)


def members(x: Tensor, groups: Tensor) -> Tensor:
    """The values of each row's chosen groups, end to end: [rows, chosen * GROUP]."""
    return grouped(x).gather(1, groups[:, :, None].expand(-1, -1, GROUP)).flatten(1)


def top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ids and values of each row's best `count`, the lower id first among equals."""
    logprobs = padded(logprobs)
    ranking = grouped(logprobs).amax(-1).argsort(descending=True, stable=True)
    groups = ranking[:, :count].sort().values
    values, places = members(logprobs, groups).sort(descending=True, stable=True)
    places = places[:, :count]
    return groups.gather(1, places // GROUP) * GROUP + places % GROUP, values[:, :count]
