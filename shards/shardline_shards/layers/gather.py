"""Puts together a result whose columns are split, perhaps unevenly, over the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shards.collectives.base import Collectives


def gather_columns(x: Tensor, shares: Sequence[range], collectives: Collectives) -> Tensor:
    """`x` is [rows, this rank's share]. The result holds every share, and no padding."""
    if len(shares) == 1:
        return x
    padded = functional.pad(x, (0, max(map(len, shares)) - x.shape[1]))
    parts = zip(collectives.gather(padded).unbind(), shares, strict=True)
    return torch.cat([part.narrow(1, 0, len(share)) for part, share in parts], dim=1)
