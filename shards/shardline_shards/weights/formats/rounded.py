"""Quantises floats as they load. Each row is taken whole and alone, with elementwise arithmetic, so
neither the shard count nor the thread count changes a weight."""

import torch
from torch import Tensor

from shardline_checkpoint.formats.rounded import INT4_CODEBOOK, Rounded, Searched
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.packed import Packed

_STRETCHES = (1.0, 0.95, 1.05, 0.9, 1.1)  # of a group's peak: the scales that are tried
_STEPS = 512  # from 0 to 1, in the table of nearest codes
_TINY = 1e-30


def to_eight_bits(form: Rounded, rows: Tensor, columns: range, backend: AnyBackend) -> Packed:
    rows, floats = rows.to(backend.device).float(), form.layout.values != "integer"
    largest = torch.finfo(torch.float8_e4m3fn).max if floats else 127
    scales = (rows.abs().amax(1, keepdim=True) / largest).clamp(min=_TINY)
    values = rows[:, as_slice(columns)] / scales
    if floats:
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = (values.round() + form.layout.zero).to(torch.uint8)
    return Packed.from_codes(form.layout, codes.contiguous(), scales=scales)


def to_four_bits(form: Searched, rows: Tensor, columns: range, backend: AnyBackend) -> Packed:
    (height, inputs), size = rows.shape, form.group_size
    groups = rows.to(backend.device).float().reshape(-1, size).T.contiguous()  # [size, groups]
    codebook = torch.tensor(INT4_CODEBOOK, device=groups.device)
    centres = (torch.arange(-_STEPS, _STEPS + 1, device=groups.device) + 0.5) / _STEPS
    nearest = torch.bucketize(centres, (codebook[1:] + codebook[:-1]) / 2)

    scales = _search(groups, codebook[nearest]).view(height, -1)
    outer = (scales.abs().amax(1, keepdim=True) / 127).clamp(min=_TINY)
    inner = (scales / outer).round()
    codes = _look_up(nearest.to(torch.uint8), groups, (inner * outer).flatten())
    return Packed.from_codes(
        form.layout,
        codes.T.reshape(height, inputs),
        scales=inner.to(torch.int8),
        super_scales=outer,
        codebook=codebook,
    ).columns(columns)


def _search(groups: Tensor, values: Tensor) -> Tensor:
    """Each trial chooses codes, and least squares gives their scale. The best fit is kept."""
    low, high = groups.amin(0), groups.amax(0)
    peaks = torch.where(-low > high, low, high)
    best, best_fit = peaks, torch.zeros_like(peaks)
    for stretch in _STRETCHES:
        chosen = _look_up(values, groups, peaks * stretch)
        overlap = _sum_rows(chosen * groups)
        scales = overlap / _sum_rows(chosen.square_()).clamp(min=_TINY)
        fit = scales * overlap  # by which the squared error falls
        best, best_fit = torch.where(fit > best_fit, scales, best), torch.maximum(fit, best_fit)
    return best


def _look_up(table: Tensor, groups: Tensor, scales: Tensor) -> Tensor:
    """The table's entry for each weight over its scale."""
    places = (groups * (_STEPS / scales)).add_(_STEPS).nan_to_num_(_STEPS).clamp_(0, 2 * _STEPS)
    return table.index_select(0, places.flatten().int()).view(groups.shape)


def _sum_rows(x: Tensor) -> Tensor:
    """By halves, since the order of torch's own sum depends on the tensor's shape."""
    while len(x) > 1:
        x = x[: len(x) // 2] + x[len(x) // 2 :]
    return x[0]
