"""Rows of q and k, where a checkpoint has the two values that turn together side by side."""

import torch
from torch import Tensor


def in_halves(rows: Tensor, head_size: int) -> Tensor:
    """The order that the backends rotate: in each head, the even rows and then the odd ones."""
    return torch.unflatten(rows, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
