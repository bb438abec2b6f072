"""A mixture of experts."""

from torch import Tensor

from shardline_checkpoint.blocks.mixture import MixtureLayout
from shardline_shards.backends.mixture import Experts, Router
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.mixture import RoutedExperts
from shardline_shards.models.blocks.base import Block, Builder
from shardline_shards.models.blocks.mlp import MlpBlock


class MixtureBlock(Block):
    def __init__(self, layout: MixtureLayout, builder: Builder) -> None:
        spec, load, self._backend = layout.spec, builder.matrix, builder.backend
        # An expert's two matrices are read together, and so are loaded side by side.
        ups, downs = zip(
            *((load(each.up), load(each.down)) for each in layout.experts), strict=True
        )
        shares = layout.experts[0].down.gathered

        def gather(x: Tensor, chosen: int) -> Tensor:
            return builder.collectives.gather_columns(x, shares, chosen)

        activation = spec.expert.activation
        experts = Experts(ups, downs, activation, spec.scales_inputs, gather if shares else None)
        self._experts = RoutedExperts(self._backend, experts, layout.experts[0].up.inputs)
        correction, scales = (
            builder.vector(name, spec.routing.count) if name else None
            for name in (spec.correction, spec.expert_scales)
        )
        self._router = Router(load(layout.router), spec.routing, correction, scales)
        self._latent = layout.latent and (load(layout.latent[0]), builder.second(layout.latent[1]))
        self._shared = MlpBlock(layout.shared, builder) if layout.shared else None
        self._shared_gate = load(layout.shared_gate) if layout.shared_gate else None

    def __call__(self, x: Tensor, batch: Batch, routed_by: Tensor | None = None) -> Tensor:
        backend = self._backend
        routes = backend.route(x if routed_by is None else routed_by, self._router)
        if self._latent:
            before, after = self._latent
            y = after(self._experts(backend.linear(x, before), routes))
        else:
            y = self._experts(x, routes)
        if self._shared is None:
            return y
        gate = None if self._shared_gate is None else backend.linear(x, self._shared_gate)
        return backend.add_gated(y, self._shared(x, batch), gate)

    def warm_up(self) -> None:
        self._experts.warm_up()
