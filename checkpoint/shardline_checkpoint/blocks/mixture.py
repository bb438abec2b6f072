"""A mixture of experts. Every rank holds the router and a slice of each expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.blocks.mlp import MlpLayout, MlpSpec
from shardline_checkpoint.layout import Projection, Slicer, table
from shardline_checkpoint.routing import Routing


@dataclass(frozen=True)
class Fused:
    """The names of two tensors that hold all the experts, along their first axis."""

    up: str
    down: str
    router: str | None = None  # if it then has another name too
    transposed: bool = False  # an expert's matrix is [inputs, outputs]
    interleaved: bool = False  # gates and `up`s take turns, and do not lie in halves


@dataclass(frozen=True)
class Latent:
    """Projections before and after the routed experts, which are then `width` wide."""

    width: int
    before: str
    after: str
    biased: bool = False


@dataclass(frozen=True, kw_only=True)
class MixtureSpec(BlockSpec):
    routing: Routing
    expert: MlpSpec  # with `{}` in its names for an expert's number
    fused: tuple[Fused, ...] = ()  # other ways in which the experts may be saved
    router: str = "mlp.gate"
    router_bias: bool = False
    # Vectors with a value for each expert, by their whole names.
    correction: str | None = None  # added to the scores to choose by, and not to the weights
    expert_scales: str | None = None  # a last factor of the weights
    scales_inputs: bool = False  # a weight multiplies an expert's input instead of its result
    latent: Latent | None = None
    shared: MlpSpec | None = None  # every token goes through it
    shared_gate: str | None = None  # gives one logit, whose sigmoid weighs the shared expert

    @property
    def has_experts(self) -> bool:
        return True

    def layout(self, slicer: Slicer) -> "MixtureLayout":
        count, prefix, latent = self.routing.count, slicer.prefix, self.latent
        inner = replace(slicer, width=latent.width) if latent else slicer
        up, down = self.expert.up, self.expert.down
        experts = (
            replace(self.expert, up=tuple(name.format(i) for name in up), down=down.format(i))
            for i in range(count)
        )
        router = table(prefix + self.router, count, slicer.width)
        return MixtureLayout(
            self,
            replace(router, biased=self.router_bias),
            tuple(each.layout(inner) for each in experts),
            _around(latent, slicer) if latent else (),
            self.shared.layout(slicer) if self.shared else None,
            table(prefix + self.shared_gate, 1, slicer.width) if self.shared_gate else None,
        )


@dataclass(frozen=True)
class MixtureLayout(BlockLayout):
    spec: MixtureSpec
    router: Projection
    experts: tuple[MlpLayout, ...]
    latent: tuple[Projection, ...]  # none, or those before and after
    shared: MlpLayout | None
    shared_gate: Projection | None

    def active_projections(self) -> Iterator[Projection]:
        return replace(self, experts=self.experts[: self.spec.routing.chosen]).projections()

    def projections(self) -> Iterator[Projection]:
        for mlp in filter(None, (*self.experts, self.shared)):
            yield from mlp.projections()
        yield from filter(None, (self.router, *self.latent, self.shared_gate))

    def vector_values(self) -> int:
        vectors = bool(self.spec.correction) + bool(self.spec.expert_scales)
        return vectors * self.spec.routing.count


def _around(latent: Latent, slicer: Slicer) -> tuple[Projection, Projection]:
    """Where ranks sum, each holds both whole: the second is linear, and can take one's term."""
    whole = range(latent.width)
    before = slicer.by_rows([latent.before], [(latent.width, whole)], latent.biased)
    if slicer.gathers:
        return before, slicer.second(latent.after, slicer.shares(latent.width), latent.biased)
    after = slicer.second(latent.after, [whole] * slicer.ranks, latent.biased)
    return before, replace(after, repeated=slicer.rank > 0)
