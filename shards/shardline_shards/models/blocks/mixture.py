"""A mixture of experts."""

from torch import Tensor

from shardline_checkpoint.blocks.mixture import MixtureLayout
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.mlp import Mixture, Mlp
from shardline_shards.models.blocks.base import Block, Builder


class MixtureBlock(Block):
    replayable = False

    def __init__(self, layout: MixtureLayout, builder: Builder) -> None:
        backend, load = builder.backend, builder.matrix
        experts = [
            Mlp(backend, load(each.up), load(each.down), each.spec.activation)
            for each in layout.experts
        ]
        self._mixture = Mixture(backend, load(layout.router), experts, layout.spec)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._mixture(x)
