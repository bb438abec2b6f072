"""The packed layouts in which a backend may be handed a matrix."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

QUANTIZATION_BLOCK = 64


@dataclass(frozen=True)
class FourBit:
    """bitsandbytes' 4-bit form: a weight is `codebook[code] * scales[row, column // 64]`."""

    kind: Literal["nf4", "fp4"]
    codes: Tensor  # uint8 [outputs, inputs / 2]; the even column is in the high half of a byte
    scales: Tensor  # float32 [outputs, inputs / 64]
    codebook: Tensor  # float32 [16]


@dataclass(frozen=True)
class EightBit:
    """bitsandbytes' int8 form: a weight is `code * scales[row] / 127`."""

    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]


# A plain tensor is [outputs, inputs], of any float type. The backend converts and moves it.
Weight = Tensor | FourBit | EightBit


def dequantize(weight: Weight) -> Tensor:
    """The [outputs, inputs] tensor that a weight stands for; float32 if it was quantised."""
    if isinstance(weight, FourBit):
        codes = torch.stack([weight.codes >> 4, weight.codes & 15], dim=-1)
        values = weight.codebook.index_select(0, codes.flatten().int())
        blocks = values.view(len(codes), -1, QUANTIZATION_BLOCK)
        return (blocks * weight.scales.unsqueeze(-1)).flatten(1)
    if isinstance(weight, EightBit):
        return weight.codes.float() * weight.scales.unsqueeze(1) / 127
    return weight
