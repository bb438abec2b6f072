"""A tensor that stays in its file."""

import mmap
from pathlib import Path

import torch
from torch import Tensor


def mapped(path: Path, span: range, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """Each view has a mapping of its own, so its pages leave this process when it is dropped."""
    if not span:
        return torch.empty(shape, dtype=dtype)
    before = span.start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(), before + len(span), access=mmap.ACCESS_COPY, offset=span.start - before
        )
    return torch.frombuffer(pages, dtype=dtype, offset=before).view(shape)
