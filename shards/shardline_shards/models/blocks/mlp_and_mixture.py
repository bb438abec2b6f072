"""An MLP beside a mixture. It is given the residual stream itself, and leaves that as it is."""

from torch import Tensor

from shardline_checkpoint.blocks.mlp_and_mixture import MlpAndMixtureLayout
from shardline_shards.backends.base import Norm
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks.base import Block, Builder
from shardline_shards.models.blocks.mixture import MixtureBlock
from shardline_shards.models.blocks.mlp import MlpBlock


class MlpAndMixtureBlock(Block):
    is_whole = True

    def __init__(self, layout: MlpAndMixtureLayout, builder: Builder) -> None:
        self._backend, self._combine, width = builder.backend, builder.combine, layout.width
        self._mlp, self._mixture = (
            MlpBlock(layout.mlp, builder),
            MixtureBlock(layout.mixture, builder),
        )
        self._before = [builder.norm(f"pre_feedforward_layernorm{n}", width) for n in ("", "_2")]
        self._after = [builder.norm(f"post_feedforward_layernorm_{n}", width) for n in (1, 2)]
        weight = builder.vector("router.scale", width) * width**-0.5
        self._before_router = Norm(weight, None, builder.spec.norm_eps, centered=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        def normed(y: Tensor, norm: Norm) -> Tensor:
            return self._backend.add_norm(y, None, norm)[0]

        dense = self._combine(self._mlp(normed(x, self._before[0]), batch))
        routed_by = normed(x, self._before_router)
        sparse = self._combine(self._mixture(normed(x, self._before[1]), batch, routed_by))
        return self._backend.add_gated(
            normed(dense, self._after[0]), normed(sparse, self._after[1])
        )

    def warm_up(self) -> None:
        self._mixture.warm_up()
