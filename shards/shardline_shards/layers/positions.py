"""Tables with a row for each position. Layers that need the same one share it."""

import math

import torch
from torch import Tensor

from shardline_checkpoint.blocks.attention import DistanceBias, Temperature
from shardline_checkpoint.families.rope import Rope
from shardline_shards.backends.base import Rotary


class PositionTables:
    def __init__(self, length: int, device: torch.device) -> None:
        self._positions = torch.arange(length, dtype=torch.float32, device=device)
        self._rotaries: dict[Rope, Rotary] = {}
        self._gains: dict[Temperature, Tensor] = {}

    def gains(self, temperature: Temperature | None) -> Tensor | None:
        if temperature and temperature not in self._gains:
            periods = ((self._positions + temperature.offset) / temperature.period).floor()
            self._gains[temperature] = 1 + temperature.gain * periods.log1p()
        return self._gains[temperature] if temperature else None

    def rotary(self, rope: Rope | None) -> Rotary | None:
        if rope is None:
            return None
        if rope not in self._rotaries:
            # Angles are rounded to float32, as they were in training.
            speeds = self._positions.new_tensor(rope.speeds_for(len(self._positions)))
            angles = torch.outer(self._positions, speeds)
            gain = rope.amplitude
            self._rotaries[rope] = Rotary(angles.cos() * gain, angles.sin() * gain)
        return self._rotaries[rope]


def distance_buckets(bias: DistanceBias) -> Tensor:
    """The bucket of each distance from -farthest to farthest, a key's place less its query's."""
    distances = torch.arange(-bias.farthest, bias.farthest + 1)
    count = bias.buckets // 2 if bias.both_ways else bias.buckets
    far = distances.abs() if bias.both_ways else (-distances).clamp(min=0)
    exact = count // 2  # the nearest distances have a bucket each
    share = (far.clamp(min=exact) / exact).log() / math.log(bias.farthest / exact)
    wide = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    return torch.where(far < exact, far, wide) + count * (bias.both_ways & (distances > 0))
