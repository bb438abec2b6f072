"""The module that runs each kind of block."""

from collections.abc import Callable, Mapping
from typing import Any

from shardline_checkpoint.blocks.attention import AttentionLayout
from shardline_checkpoint.blocks.base import BlockLayout
from shardline_checkpoint.blocks.mixture import MixtureLayout
from shardline_checkpoint.blocks.mlp import MlpLayout
from shardline_shards.models.blocks.attention import AttentionBlock
from shardline_shards.models.blocks.base import Block, Builder
from shardline_shards.models.blocks.mixture import MixtureBlock
from shardline_shards.models.blocks.mlp import MlpBlock

BLOCKS: Mapping[type[BlockLayout], Callable[[Any, Builder], Block]] = {
    AttentionLayout: AttentionBlock,
    MixtureLayout: MixtureBlock,
    MlpLayout: MlpBlock,
}
