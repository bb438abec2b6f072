"""The packed layouts in which a backend may be handed a matrix. Many formats share one."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packed:
    """Tensors that stand for a matrix. Each has a row for each output, unless it is `shared`."""

    codes: Tensor  # [outputs, inputs / codes_per_byte]
    scales: Tensor  # float32, one for each group of a row's inputs
    codes_per_byte: ClassVar[int] = 1
    shared: ClassVar[tuple[str, ...]] = ()

    def unpack(self) -> Tensor:
        """The matrix, in float32."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.codes.shape[1] * self.codes_per_byte])

    @property
    def group_size(self) -> int:
        return self.shape.numel() // self.scales.numel()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def to(self, device: torch.device) -> "Packed":
        return replace(self, **{name: part.to(device) for name, part in self.tensors().items()})


@dataclass(frozen=True)
class FourBit(Packed):
    """A weight is `codebook[code] * scale`. An even column's code is the high half of a uint8."""

    codebook: Tensor  # float32 [16]
    kind: str  # the codebook's name, for kernels that have it built in
    codes_per_byte = 2
    shared = ("codebook",)

    def unpack(self) -> Tensor:
        codes = torch.stack([self.codes >> 4, self.codes & 15], dim=-1)
        values = self.codebook.index_select(0, codes.flatten().int())
        return (
            values.view(*self.scales.shape, self.group_size) * self.scales.unsqueeze(-1)
        ).flatten(1)


class EightBit(Packed):
    """A weight is `code * scales[row] / 127`, with int8 codes."""

    def unpack(self) -> Tensor:
        return self.codes.float() * self.scales.unsqueeze(1) / 127


# A plain tensor is [outputs, inputs], of any float type. The backend converts and moves it.
Weight = Tensor | Packed


def dequantize(weight: Weight) -> Tensor:
    return weight.unpack() if isinstance(weight, Packed) else weight


def stack(parts: list[Weight]) -> Weight:
    """The parts' rows, one below the other, in contiguous memory of their own."""
    packed = [part for part in parts if isinstance(part, Packed)]
    if len(packed) < len(parts):  # a saved checkpoint may leave some of them unquantised
        return torch.cat([dequantize(part) for part in parts]).contiguous()
    names = packed[0].tensors().keys() - packed[0].shared
    rows = {name: torch.cat([getattr(part, name) for part in packed]) for name in names}
    return replace(packed[0], **rows)
