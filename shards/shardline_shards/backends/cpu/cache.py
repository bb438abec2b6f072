"""Keys and values in the layout that the attention kernel reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.cpu.memory import untouched
from shardline_shards.backends.cpu.panels import PANEL


@dataclass(frozen=True)
class PagedCache:
    handle: _kernels.Cache
    kv_heads: int
    head_size: int
    has_values: bool
    held: Tensor


def new_cache(
    blocks: int, kv_heads: int, head_size: int, has_values: bool, dtype: torch.dtype
) -> PagedCache:
    strips = head_size + has_values * (
        head_size + -head_size % PANEL
    )  # of keys, and of padded values
    data = untouched(blocks * kv_heads * strips * PANEL * dtype.itemsize)
    form = _kernels.Format[str(dtype).removeprefix("torch.")]
    handle = _kernels.Cache(form, blocks, kv_heads, head_size, data.data_ptr())
    return PagedCache(handle, kv_heads, head_size, has_values, data)
