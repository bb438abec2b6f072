"""Tables with a row for each position. Layers that need the same one share it."""

import torch

from shardline_checkpoint.families.rope import Rope
from shardline_shards.backends.base import Rotary


class PositionTables:
    def __init__(self, length: int, device: torch.device) -> None:
        self._positions = torch.arange(length, dtype=torch.float32, device=device)
        self._rotaries: dict[Rope, Rotary] = {}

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
