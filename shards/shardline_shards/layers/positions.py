"""Tables with a row for each position. Layers that need the same one share it.

Their bits may not depend on the processor, as those of torch's float32 functions do. A function of
a few distinct values is taken in float64 and rounded. The rotary tables have millions, of which one
might round the other way, so they are made by exactly rounded arithmetic alone.
"""

import math

import torch
from torch import Tensor

from shardline_checkpoint.blocks.attention import DistanceBias, Temperature
from shardline_checkpoint.families.rope import Rope
from shardline_shards.backends.base import Rotary

_ANGLES_AT_ONCE = 1 << 16  # they stay in a CPU's cache
# In two parts. The first has 27 bits, so its product with a number of half turns is exact.
_PI = 3.141592651605606, 1.984187159361081e-09


class PositionTables:
    def __init__(self, length: int, device: torch.device) -> None:
        self._positions = torch.arange(length, dtype=torch.float32, device=device)
        self._rotaries: dict[Rope, Rotary] = {}
        self._gains: dict[Temperature, Tensor] = {}

    def gains(self, temperature: Temperature | None) -> Tensor | None:
        if temperature and temperature not in self._gains:
            periods = ((self._positions + temperature.offset) / temperature.period).floor()
            self._gains[temperature] = 1 + temperature.gain * periods.double().log1p().float()
        return self._gains[temperature] if temperature else None

    def rotary(self, rope: Rope | None) -> Rotary | None:
        if rope is None:
            return None
        if rope not in self._rotaries:
            # Angles are rounded to float32, as they were in training.
            speeds = self._positions.new_tensor(rope.speeds_for(len(self._positions)))
            angles = torch.outer(self._positions, speeds)
            pieces = map(cos_and_sin, angles.flatten().split(_ANGLES_AT_ONCE))
            tables = (torch.cat(each).view(angles.shape) for each in zip(*pieces, strict=True))
            self._rotaries[rope] = Rotary(*(table.mul_(rope.amplitude) for table in tables))
        return self._rotaries[rope]


def cos_and_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    """Of float32 angles below 2 ** 27, by Taylor's series in float64."""
    half_turns = (angles.double() * (1 / math.pi)).round_()
    rest = angles - half_turns * _PI[0] - half_turns * _PI[1]
    signs, square = 1 - 2 * (half_turns.int() & 1), rest * rest

    def series(first_power: int) -> Tensor:
        total = torch.zeros_like(square)
        for term in reversed(range(9)):
            total.mul_(square).add_((-1) ** term / math.factorial(first_power + 2 * term))
        return total

    return series(0).float() * signs, series(1).mul_(rest).float() * signs


def distance_buckets(bias: DistanceBias) -> Tensor:
    """The bucket of each distance from -farthest to farthest, a key's place less its query's."""
    distances = torch.arange(-bias.farthest, bias.farthest + 1)
    count = bias.buckets // 2 if bias.both_ways else bias.buckets
    far = distances.abs() if bias.both_ways else (-distances).clamp(min=0)
    exact = count // 2  # the nearest distances have a bucket each
    share = (far.clamp(min=exact) / exact).double().log().float() / math.log(bias.farthest / exact)
    wide = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    return torch.where(far < exact, far, wide) + count * (bias.both_ways & (distances > 0))
