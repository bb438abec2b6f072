"""The module that runs each kind of block."""

from collections.abc import Callable, Mapping
from typing import Any

from shardline_checkpoint.blocks.attention import AttentionLayout
from shardline_checkpoint.blocks.base import BlockLayout
from shardline_checkpoint.blocks.cross_attention import CrossAttentionLayout
from shardline_checkpoint.blocks.latent_attention import LatentAttentionLayout
from shardline_checkpoint.blocks.layer_embedding import LayerEmbeddingLayout
from shardline_checkpoint.blocks.mixture import MixtureLayout
from shardline_checkpoint.blocks.mlp import MlpLayout
from shardline_checkpoint.blocks.mlp_and_mixture import MlpAndMixtureLayout
from shardline_checkpoint.blocks.recurrence import RecurrenceLayout
from shardline_shards.models.blocks.attention import AttentionBlock
from shardline_shards.models.blocks.base import Block, Builder
from shardline_shards.models.blocks.cross_attention import CrossAttentionBlock
from shardline_shards.models.blocks.latent_attention import LatentAttentionBlock
from shardline_shards.models.blocks.layer_embedding import LayerEmbeddingBlock
from shardline_shards.models.blocks.mixture import MixtureBlock
from shardline_shards.models.blocks.mlp import MlpBlock
from shardline_shards.models.blocks.mlp_and_mixture import MlpAndMixtureBlock
from shardline_shards.models.blocks.recurrence import RecurrenceBlock

BLOCKS: Mapping[type[BlockLayout], Callable[[Any, Builder], Block]] = {
    AttentionLayout: AttentionBlock,
    CrossAttentionLayout: CrossAttentionBlock,
    MixtureLayout: MixtureBlock,
    MlpLayout: MlpBlock,
    LatentAttentionLayout: LatentAttentionBlock,
    LayerEmbeddingLayout: LayerEmbeddingBlock,
    MlpAndMixtureLayout: MlpAndMixtureBlock,
    RecurrenceLayout: RecurrenceBlock,
}
