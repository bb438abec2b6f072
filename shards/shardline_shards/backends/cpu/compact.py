"""bfloat16 weights in 12 bits each, without loss, so that a step reads a quarter less memory.

The high byte of a weight is its sign and most of its exponent. In a trained matrix 15 values of it
cover nearly every weight, so a 4-bit code stands for it. The few other weights are listed apart.
CompactBFloat16 in csrc/kernels/formats.h reads the result.
"""

import numpy as np
import torch
from torch import Tensor

_STEP_INPUTS = 4
_SAMPLE = 1 << 15
_MOST_OUTLIERS = 0.005  # each costs about as much as 30 weights


class Compactor:
    """Takes the panels of one matrix in order, and gathers their outliers."""

    def __init__(self, common: Tensor, inputs: int) -> None:
        self.high_bytes = torch.cat([common.new_zeros(1), common]).byte()  # code 0 is for zeros
        codes = torch.zeros(256, dtype=torch.uint8)
        codes[common] = torch.arange(1, 16, dtype=torch.uint8)
        self._codes = codes.numpy().tobytes()
        self._inputs = inputs
        self._panels = 0
        self._places: list[Tensor] = []  # within the matrix, as [panel, input, 16]
        self._weights: list[Tensor] = []

    @classmethod
    def suiting(cls, weight: Tensor) -> "Compactor | None":
        """None if a sample shows that the matrix would not gain."""
        rows, inputs = weight.shape
        if inputs % _STEP_INPUTS or weight.numel() == 0:
            return None
        sample = weight.detach()[:: max(1, rows * inputs // _SAMPLE)].bfloat16().flatten()
        counts = _high_bytes(sample[sample != 0].view(torch.int16)).bincount(minlength=256)
        common = counts.topk(15)
        if counts.sum() - common.values.sum() > _MOST_OUTLIERS * len(sample):
            return None
        return cls(common.indices, inputs)

    def compact(self, panels: Tensor) -> Tensor:
        """bfloat16 [panels, inputs, 16] as uint8 [panels, steps, 3, 32]."""
        words = panels.contiguous().view(torch.int16).flatten()
        high = bytearray(_high_bytes(words).numpy())
        codes, low = torch.frombuffer(high.translate(self._codes), dtype=torch.uint8), words.byte()
        apart = torch.from_numpy(np.flatnonzero(codes.numpy() == 0))
        low[apart] = 0
        apart = apart[words[apart] != 0]
        self._places.append(apart + self._panels * self._inputs * 16)
        self._weights.append(words[apart].view(torch.bfloat16).float())
        self._panels += len(panels)

        early, late = codes.view(-1, 2, 32).unbind(1)
        steps = torch.cat([low.view(-1, 64), early | (late << 4)], dim=1)
        runs = (
            steps.view(torch.int64).view(-1, 2, 2).transpose(1, 2)
        )  # of 8 bytes: [b, a] to [a, b]
        return runs.contiguous().view(torch.uint8).view(len(panels), -1, 3, 32)

    def outliers(self) -> tuple[Tensor, Tensor]:
        """The kernels' Outlier records, and where those of each pair of panels start."""
        places, weights = torch.cat(self._places), torch.cat(self._weights)
        panel, column, place = (
            places // (16 * self._inputs),
            places // 16 % self._inputs,
            places % 16,
        )
        output = panel % 2 * 16 + place % 2 * 8 + place // 2
        records = torch.stack([(32 * column + output).int(), weights.view(torch.int32)], dim=1)
        return records, torch.searchsorted(panel, torch.arange(0, self._panels + 1, 2))


def _high_bytes(words: Tensor) -> Tensor:
    return (words >> 8).byte()
