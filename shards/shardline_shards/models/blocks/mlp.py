"""A feed-forward block."""

from torch import Tensor

from shardline_checkpoint.blocks.mlp import MlpLayout
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks.base import Block, Builder


class MlpBlock(Block):
    def __init__(self, layout: MlpLayout, builder: Builder) -> None:
        self._backend, self._activation = builder.backend, layout.spec.activation
        self._up, self._down = builder.matrix(layout.up), builder.second(layout.down)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._backend.linear(x, self._up, self._activation))
