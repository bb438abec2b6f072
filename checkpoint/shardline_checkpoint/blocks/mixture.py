"""A mixture of experts. Every rank holds the router and a slice of each expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.blocks.mlp import MlpLayout, MlpSpec
from shardline_checkpoint.layout import Projection, Slicer, table


@dataclass(frozen=True, kw_only=True)
class MixtureSpec(BlockSpec):
    count: int
    chosen: int  # for each token
    renormalize: bool  # the chosen experts' weights add up to 1
    expert: MlpSpec  # with `{}` in its names for an expert's number
    router: str = "mlp.gate"

    def layout(self, slicer: Slicer) -> "MixtureLayout":
        up, down = self.expert.up, self.expert.down
        experts = (
            replace(self.expert, up=tuple(name.format(i) for name in up), down=down.format(i))
            for i in range(self.count)
        )
        router = table(slicer.prefix + self.router, self.count, slicer.width)
        return MixtureLayout(self, router, tuple(each.layout(slicer) for each in experts))


@dataclass(frozen=True)
class MixtureLayout(BlockLayout):
    spec: MixtureSpec
    router: Projection
    experts: tuple[MlpLayout, ...]

    def projections(self) -> Iterator[Projection]:
        for expert in self.experts:
            yield from expert.projections()
        yield self.router
