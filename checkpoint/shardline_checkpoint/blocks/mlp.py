"""A feed-forward block."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline_checkpoint.activations import Activation
from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.layout import Projection, Slicer


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    width: int
    activation: Activation
    biased: bool = False
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two parts make a gated MLP
    down: str = "mlp.down_proj"

    def under(self, module: str) -> "MlpSpec":
        """The same MLP, with its matrices in another module."""
        *up, down = (f"{module}.{name.rpartition('.')[2]}" for name in (*self.up, self.down))
        return replace(self, up=tuple(up), down=down)

    def layout(self, slicer: Slicer) -> "MlpLayout":
        shares, parts = slicer.shares(self.width), len(self.up)
        part = self.width, shares[slicer.rank]
        up = slicer.by_rows(self.up, [part] * parts, self.biased, gated=parts == 2)
        return MlpLayout(self, up, slicer.second(self.down, shares, self.biased))


@dataclass(frozen=True)
class MlpLayout(BlockLayout):
    spec: MlpSpec
    up: Projection
    down: Projection

    def projections(self) -> Iterable[Projection]:
        return self.up, self.down
