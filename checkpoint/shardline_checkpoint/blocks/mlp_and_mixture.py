"""Gemma 4's MLP beside a mixture. Each has its own norms, before and after."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.blocks.mixture import MixtureLayout, MixtureSpec
from shardline_checkpoint.blocks.mlp import MlpLayout, MlpSpec
from shardline_checkpoint.layout import Projection, Slicer


@dataclass(frozen=True)
class MlpAndMixtureSpec(BlockSpec):
    mlp: MlpSpec
    mixture: MixtureSpec

    @property
    def has_experts(self) -> bool:
        return True

    def layout(self, slicer: Slicer) -> "MlpAndMixtureLayout":
        return MlpAndMixtureLayout(
            self.mlp.layout(slicer), self.mixture.layout(slicer), slicer.width
        )


@dataclass(frozen=True)
class MlpAndMixtureLayout(BlockLayout):
    mlp: MlpLayout
    mixture: MixtureLayout
    width: int

    def projections(self) -> Iterable[Projection]:
        return *self.mlp.projections(), *self.mixture.projections()

    def vector_values(self) -> int:
        return self.mixture.vector_values() + 5 * self.width  # the router has a norm too
