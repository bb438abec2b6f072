"""Quantised matrices, as formats hand them to backends.

`shardline_checkpoint.packing` describes the layouts, and gives each tensor's type and shape.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_checkpoint.packing import PLANES, PackedLayout

_SHARED = ("codebook", "group_index")  # every other tensor has a row for each output


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix in one layout. Its tensors may be views; `stack` makes them contiguous."""

    layout: PackedLayout
    inputs: int
    codes: Tensor  # as `pack_bits` leaves them
    scales: Tensor
    high_codes: Tensor | None = None
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    codebook: Tensor | None = None
    group_index: Tensor | None = None

    def __post_init__(self) -> None:
        """Kernels take addresses, and trust the layout."""
        expected = self.layout.tensors(*self.shape)
        found = {
            name: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in self.tensors().items()
        }
        for name in expected | found:
            if found.get(name) != expected.get(name):
                raise ValueError(f"its {name} are {found.get(name)}, not {expected.get(name)}")

    @classmethod
    def from_codes(cls, layout: PackedLayout, codes: Tensor, **tensors: Tensor) -> "Packed":
        """From uint8 [rows, inputs], with one code in each, and the layout's other tensors."""
        low, high = PLANES[layout.bits]
        if high:
            tensors["high_codes"] = pack_bits(codes >> low, high)
            codes = codes & (1 << low) - 1
        return cls(layout, codes.shape[1], pack_bits(codes, low), **tensors)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.inputs])

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes(*self.shape)

    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def to(self, device: torch.device) -> "Packed":
        return self._changed(self.tensors(), lambda tensor: tensor.to(device).contiguous())

    def rows(self, index: slice | Tensor) -> "Packed":
        """A view of a slice of the rows, or a copy of those that a tensor lists."""
        return self._changed(self.tensors().keys() - _SHARED, lambda tensor: tensor[index])

    def columns(self, columns: range) -> "Packed":
        """A slice of the inputs, in the layout that `PackedLayout.cut` gives."""
        old, new, device = self.layout, self.layout.cut(columns), self.codes.device
        tensors = self.tensors()
        for name, bits in zip(("codes", "high_codes"), PLANES[old.bits], strict=True):
            if bits:
                tensors[name] = _cut_bits(tensors[name], bits, columns)
        levels = (
            (("scales", "zeros", "minimums"), old.group_size, new.group_size),
            (("super_scales", "super_minimums"), old.super_size, new.super_size),
        )
        for names, size, new_size in levels:
            if size is not None:
                first = columns.start if new_size else columns.start // size * size
                kept = torch.arange(first, columns.stop, new_size or size, device=device) // size
                tensors |= {name: tensors[name][:, kept] for name in names if name in tensors}
        if self.group_index is not None:
            tensors["group_index"] = self.group_index[columns.start : columns.stop]
        elif new.indexed_groups and old.group_size:
            groups = torch.arange(columns.start, columns.stop, device=device) // old.group_size
            tensors["group_index"] = (groups - groups[0]).int()
        return Packed(new, len(columns), **tensors)

    def unpack_codes(self) -> Tensor:
        """uint8 [rows, inputs]."""
        low, high = PLANES[self.layout.bits]
        codes = unpack_bits(self.codes, low)[:, : self.inputs]
        if self.high_codes is None:
            return codes
        return codes | unpack_bits(self.high_codes, high)[:, : self.inputs] << low

    def group_factors(self) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and minimum, its super-group's applied: float32 [rows, groups]."""
        layout, scales, minimums = self.layout, self.scales, self.minimums
        if layout.scale_type == "uint4":
            scales, minimums = scales & 15, scales >> 4
        scales, minimums = scales.float(), None if minimums is None else minimums.float()
        each = layout.super_size and layout.group_size and layout.super_size // layout.group_size
        if self.super_scales is not None:
            outer = _repeat(self.super_scales.float(), each, scales.shape[1])
            scales = scales / outer if layout.super_divides else scales * outer
        if minimums is not None and self.super_minimums is not None:
            minimums = minimums * _repeat(self.super_minimums.float(), each, scales.shape[1])
        return scales, minimums

    def unpack(self) -> Tensor:
        """The matrix, in float32."""
        codes, (scales, minimums) = self.unpack_codes(), self.group_factors()
        if self.codebook is not None:
            values = self.codebook.index_select(0, codes.flatten().int()).view(codes.shape)
        elif self.layout.values == "integer":
            values = codes.float()
            values -= self.layout.zero if self.zeros is None else self._for_inputs(self.zeros)
        else:
            values = codes.view(getattr(torch, self.layout.values)).float()
        values *= self._for_inputs(scales)
        return values if minimums is None else values.add_(self._for_inputs(minimums))

    def _for_inputs(self, for_groups: Tensor) -> Tensor:
        if self.group_index is not None:
            return for_groups.index_select(1, self.group_index)
        return _repeat(for_groups, self.layout.group_size, self.inputs)

    def _changed(self, names: Iterable[str], change: Callable[[Tensor], Tensor]) -> "Packed":
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        return replace(self, **changed)


# A plain tensor is [outputs, inputs], of any float type. The backend converts and moves it.
Part = Tensor | Packed


@dataclass(frozen=True, eq=False)
class Stacked:
    """The rows of parts that cannot be one, such as q and k in 4 bits above v in 6."""

    parts: tuple[Part, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def unpack(self) -> Tensor:
        return torch.cat([dequantize(part).float() for part in self.parts])


Weight = Part | Stacked


def parts_of(weight: Weight) -> tuple[Part, ...]:
    return weight.parts if isinstance(weight, Stacked) else (weight,)


def dequantize(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.unpack()


def stack(weights: Iterable[Weight]) -> Weight:
    """The rows, one below the other. Nothing is unpacked, and a lone tensor may not be copied."""
    runs: list[list[Part]] = []
    for part in (part for weight in weights for part in parts_of(weight)):
        if runs and _alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    parts = tuple(map(_join, runs))
    return parts[0] if len(parts) == 1 else Stacked(parts)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes of 1, 2, 4 or 8 bits, packed along the last axis with the first lowest."""
    if bits == 8:
        return codes
    each = 8 // bits
    if codes.shape[-1] % each:
        codes = functional.pad(codes, (0, -codes.shape[-1] % each))
    packed = codes[..., ::each].clone(memory_format=torch.contiguous_format)
    for place in range(1, each):
        packed |= codes[..., place::each] << place * bits
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The reverse of `pack_bits`. A little-endian int32 of codes can be viewed as its input."""
    if bits == 8:
        return packed
    codes = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(codes, dim=-1).flatten(-2)


def _cut_bits(packed: Tensor, bits: int, columns: range) -> Tensor:
    each = 8 // bits
    held, skipped = (
        packed[:, columns.start // each : -(-columns.stop // each)],
        columns.start % each,
    )
    if not skipped:
        return held
    return pack_bits(unpack_bits(held, bits)[:, skipped : skipped + len(columns)], bits)


def _repeat(factors: Tensor, times: int | None, length: int) -> Tensor:
    """Each column `times` times. None means that there is one column, which broadcasts."""
    if times is None:
        return factors
    return factors.unsqueeze(2).expand(-1, -1, times).flatten(1)[:, :length]


def _alike(first: Part, second: Part) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    shared = first.tensors().keys() & _SHARED
    return first.layout == second.layout and all(
        torch.equal(getattr(first, name), getattr(second, name)) for name in shared
    )


def _join(parts: list[Any]) -> Part:
    if not isinstance(first := parts[0], Packed):
        return (torch.cat(parts) if parts[1:] else first).contiguous()
    tensors = {
        name: tensor.clone() if name in _SHARED else torch.cat([getattr(p, name) for p in parts])
        for name, tensor in first.tensors().items()
    }
    return Packed(first.layout, first.inputs, **{k: t.contiguous() for k, t in tensors.items()})
