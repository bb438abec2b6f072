"""Any packed layout, as the kernels read it (`Grouping` in csrc/operations.h)."""

from itertools import accumulate

import torch
from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.cpu.panels import PANEL, Panels, address, by_input, in_strip_order
from shardline_shards.backends.packed import Packed

_STEP = 16  # inputs whose codes are read together
_RUN_STEPS = 4  # at most: in fixed point, a run's activations share a scale
_INT8_RUN_STEPS = 2  # all that csrc/kernels/int8.cpp has room for
_FACTORS = ("scales", "zeros", "minimums", "super_scales", "super_minimums")
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def lay_out_grouped(
    weight: Packed, rows: Tensor, form: _kernels.Format, arena: Arena, kernels: _kernels.Kernels
) -> Panels:
    """`rows` has the source row of each packed output."""
    layout, inputs, count = weight.layout, weight.inputs, len(rows) // PANEL
    if layout.values == "codebook" and layout.bits != 4:
        raise ValueError(f"the CPU kernels look up codes of 4 bits, not of {layout.bits}")
    if (layout.group_size or _STEP) % _STEP:
        raise ValueError(f"groups of {layout.group_size} inputs are not a multiple of {_STEP}")
    sorted_inputs, bounds = _groups(weight)
    is_int8 = form == _kernels.Format.grouped_a8
    runs = _runs(weight, bounds, _INT8_RUN_STEPS if is_int8 else _RUN_STEPS)
    order = None if sorted_inputs is None else _places(runs, bounds, sorted_inputs)

    factors: list[Tensor | None] = [getattr(weight, name) for name in _FACTORS]
    sizes = [0 if each is None else PANEL * each.shape[1] * each.itemsize for each in factors]
    code_bytes = -(-inputs // _STEP) * _STEP * PANEL * layout.bits // 8
    *starts, panel_bytes = accumulate(sizes, initial=code_bytes)
    panel_bytes += -panel_bytes % 64  # codes are read in whole cache lines
    starts = [start if size else 0 for start, size in zip(starts, sizes, strict=True)]
    if layout.scale_type == "uint4":
        starts[_FACTORS.index("minimums")] = starts[_FACTORS.index("scales")]
    grouping = _kernels.Grouping(
        _kernels.Values[layout.values],
        layout.bits,
        layout.zero if layout.values == "integer" and not layout.has_zeros else 0,
        _kernels.Scale[layout.scale_type],
        _kernels.Scale[layout.super_type or "float32"],
        layout.super_divides,
        panel_bytes,
        starts,
        len(runs),
        int(runs[:, 1].sum()),
        address(runs),
        address(order),
    )

    panels = arena.take(count * panel_bytes).view(count, panel_bytes)
    if count and inputs:
        codes = weight.codes.contiguous()
        high = None if weight.high_codes is None else weight.high_codes.contiguous()
        source = address(codes), address(high), address(rows)
        kernels.pack_codes(
            grouping, *source, count, inputs, address(sorted_inputs), address(panels)
        )
        for factor, start, size in zip(factors, starts, sizes, strict=True):
            if factor is not None:
                bits = factor.view(_SAME_SIZE[factor.itemsize])
                place = panels[:, start : start + size].view(bits.dtype).unflatten(1, (-1, PANEL))
                place.copy_(by_input(bits.index_select(0, in_strip_order(rows, factor.dtype))))
    codebook = None if weight.codebook is None else weight.codebook.clone()
    return Panels(form, panels, codebook=codebook, grouping=grouping, tables=(runs, order))


def _groups(weight: Packed) -> tuple[Tensor | None, Tensor]:
    """The inputs sorted by group, unless they are in order, and the bounds of groups among them."""
    index, groups = weight.group_index, weight.scales.shape[1]
    if index is None:
        size = weight.layout.group_size or weight.inputs
        return None, (torch.arange(groups + 1) * size).clamp(max=weight.inputs)
    if ((index < 0) | (index >= groups)).any():
        raise ValueError(f"an input names a group that is not among the matrix's {groups}")
    in_order, inputs = index.sort(stable=True)
    return inputs.int(), torch.searchsorted(in_order, torch.arange(groups + 1, dtype=torch.int32))


def _runs(weight: Packed, bounds: Tensor, longest: int) -> Tensor:
    """int32 [runs, 4], as `Run` has them."""
    first, end = bounds[:-1] // _STEP, -(-bounds[1:] // _STEP)
    counts = -(-(end - first) // longest) * (bounds.diff() > 0)
    groups, within = _expand(counts)
    starts = first[groups] + within * longest
    steps = (end[groups] - starts).clamp(max=longest)
    size, super_size = weight.layout.group_size, weight.layout.super_size
    supers = groups // (super_size // size) if size and super_size else torch.zeros_like(groups)
    return torch.stack([starts, steps, groups, supers], dim=1).int()


def _places(runs: Tensor, bounds: Tensor, sorted_inputs: Tensor) -> Tensor:
    """The input at each place of each run, or -1 where that is another group's."""
    run, within = _expand(runs[:, 1].long() * _STEP)
    places, groups = runs[run, 0] * _STEP + within, runs[run, 2]
    own = (bounds[groups] <= places) & (places < bounds[groups + 1])
    return torch.where(own, sorted_inputs[places * own], -1)


def _expand(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each i and j with j < counts[i]."""
    outer = torch.repeat_interleave(counts)
    return outer, torch.arange(len(outer)) - (counts.cumsum(0) - counts)[outer]
