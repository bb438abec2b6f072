"""A feed-forward block."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardline_checkpoint.blocks.base import ActivationName, BlockLayout, BlockSpec
from shardline_checkpoint.layout import Projection, Slicer


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    width: int
    activation: ActivationName
    biased: bool = False
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two parts make a gated MLP
    down: str = "mlp.down_proj"

    def layout(self, slicer: Slicer) -> "MlpLayout":
        part, parts = (self.width, slicer.split(self.width)), len(self.up)
        up = slicer.by_rows(self.up, [part] * parts, self.biased, gated=parts == 2)
        return MlpLayout(self, up, slicer.by_columns(self.down, *part, self.biased))


@dataclass(frozen=True)
class MlpLayout(BlockLayout):
    spec: MlpSpec
    up: Projection
    down: Projection

    def projections(self) -> Iterable[Projection]:
        return self.up, self.down
