"""What all layouts of the kernels share: a matrix is cut into panels of 16 outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shards import _kernels

PANEL = 16  # outputs in a panel, and tokens in a cache block


@dataclass(frozen=True)
class Panels:
    """The weights of a `_kernels.Matrix`."""

    form: _kernels.Format
    panels: Tensor
    scales: Tensor | None = None
    codebook: Tensor | None = None
    grouping: _kernels.Grouping | None = None
    tables: tuple[Tensor | None, ...] = ()  # what `grouping` points into


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """The address of a tensor that a kernel can read as `shape`."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        wanted = f"{str(dtype).removeprefix('torch.')} {list(shape)}"
        raise ValueError(f"expected contiguous {wanted}, got {tensor.dtype} {list(tensor.shape)}")
    return tensor.data_ptr()


def row_order(rows: int, gated: bool) -> Tensor:
    """The source row of each packed output. Padding repeats row 0; its results are dropped."""
    halves = torch.arange(rows).view(2 if gated else 1, rows // 2 if gated else rows)
    halves = functional.pad(halves, (0, -halves.shape[1] % (PANEL if gated else 2 * PANEL)))
    return halves.view(len(halves), halves.shape[1] // PANEL, PANEL).transpose(0, 1).flatten()


def in_strip_order(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """In bfloat16, outputs i and i + 8 are neighbours."""
    if dtype != torch.bfloat16:
        return rows
    return rows.view(-1, 2, PANEL // 2).transpose(1, 2).flatten()


def by_input(rows: Tensor) -> Tensor:
    """[panels * 16, inputs] as [panels, inputs, 16]."""
    return rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)
