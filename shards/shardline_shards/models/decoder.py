"""The one native decoder. A family is a spec; nothing here names one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shardline_checkpoint.blocks.base import BlockLayout
from shardline_checkpoint.families.spec import DecoderSpec, Sublayer
from shardline_checkpoint.model_layout import Layout
from shardline_shards.backends.base import Norm
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.cache import Caches
from shardline_shards.layers.gather import gather_columns
from shardline_shards.layers.positions import PositionTables
from shardline_shards.models.base import Model
from shardline_shards.models.blocks import BLOCKS
from shardline_shards.models.blocks.base import Block, Builder, CachingBlock, RecurrentBlock
from shardline_shards.weights.adapters import AdaptingLoader
from shardline_shards.weights.loader import Loader


@dataclass(frozen=True, slots=True)
class _Sublayer:
    norm: Norm | None
    block: Block
    norm_after: Norm | None
    stream_scale: float | None


class Decoder(Model):
    """The whole residual stream runs smaller by `_unit`, so that one scale need not be applied.

    The norms that write to it shrink their weights to match, and those that read it their epsilon.
    That is the same function with fewer operations, and further from float16's limit.
    """

    impl = "native"
    bit_exact = True
    replayable = True

    def __init__(self, spec: DecoderSpec, loader: Loader, collectives: Collectives) -> None:
        self._spec, self._backend, self._collectives = spec, loader.backend, collectives
        layout = Layout(spec, collectives.rank, collectives.size, loader.format.group_size)
        self._vocabulary = layout.vocabulary
        # The largest matrices go first, while there is most room for the copy that loading makes.
        self._embedding, self._head = loader.embedding_and_head(
            layout.embedding, layout.head, spec.tied
        )
        self._positions = loader.matrix(layout.positions) if layout.positions else None
        top = Builder(spec, loader, collectives, self._embed)
        self._sublayers = [
            _load(*pair, replace(top, prefix=slicer.prefix))
            for layer, blocks, slicer in zip(
                spec.layers, layout.layers, layout.slicers, strict=True
            )
            for pair in zip(layer, blocks, strict=True)
        ]
        norm = _reading_norm(spec.names.final_norm, top)
        self._final_norm = replace(norm, weight=norm.weight * spec.logit_scale)
        self._embedding_scale = spec.embedding_scale / _unit(spec)

        self.adapters = loader.adapters if isinstance(loader, AdaptingLoader) else None
        self.vocab_size = spec.vocab_size
        self.weight_bytes = loader.bytes_held
        blocks = [sublayer.block for sublayer in self._sublayers]
        self._caching = [block for block in blocks if isinstance(block, CachingBlock)]
        self._recurrent = [block for block in blocks if isinstance(block, RecurrentBlock)]
        self._caches = Caches(
            self._backend,
            [block.attention for block in self._caching],
            [block.state_shapes for block in self._recurrent],
        )
        self.cache_groups = self._caches.groups

    def allocate(self, blocks: Sequence[int], max_positions: int) -> None:
        caches, tables = self._caches, PositionTables(max_positions, self._backend.device)
        for block in self._caching:  # let go of the old caches before making any new one
            block.bind(block.attention, None, tables)
        for recurrent in self._recurrent:
            recurrent.bind(len(blocks) - 1, ())
        caches.allocate(blocks)
        for recurrent, pools in zip(self._recurrent, caches.states, strict=True):
            recurrent.bind(len(blocks) - 1, pools)
        for block, grouped, cache in zip(
            self._caching, caches.attentions, caches.layers, strict=True
        ):
            block.bind(grouped, cache, tables)

    def warm_up(self) -> None:
        for sublayer in self._sublayers:
            sublayer.block.warm_up()

    def forward(self, batch: Batch) -> Tensor:
        if self.adapters:
            self.adapters.slots = batch.adapter_slots
        backend, residual = self._backend, None
        x = self._collectives.sum(self._embed(batch.token_ids))
        if self._embedding_scale != 1:
            x = backend.multiply(x, self._embedding_scale)
        if self._positions is not None:
            residual = backend.embed(batch.positions, self._positions)
        for sublayer in self._sublayers:
            if sublayer.norm is not None:
                x, residual = backend.add_norm(x, residual, sublayer.norm)
            else:
                x = residual = x if residual is None else backend.add_gated(residual, x)
            x = sublayer.block(x, batch)
            if not sublayer.block.is_whole:
                x = self._collectives.sum(x)
            if sublayer.norm_after is not None:
                x = backend.add_norm(x, None, sublayer.norm_after)[0]
            if sublayer.stream_scale is not None:
                x = backend.multiply(backend.add_gated(residual, x), sublayer.stream_scale)
                residual = None
        return backend.add_norm(x, residual, self._final_norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._backend.linear(hidden, self._head)
        logits = gather_columns(own, self._vocabulary, self._collectives).float()
        if (cap := self._spec.logit_cap) is None:
            return logits
        logits = logits / cap
        # torch may round an element by where it lies in a tensor; alone, a row lies the same way.
        for rows in logits.split(1) if self._backend.bit_exact else [logits]:
            rows.tanh_()
        return logits.mul_(cap)

    def _embed(self, ids: Tensor) -> Tensor:
        first_id = self._vocabulary[self._collectives.rank].start
        return self._backend.embed(ids, self._embedding, first_id)


def _unit(spec: DecoderSpec) -> float:
    """The embeddings' scale, if only norms touch the stream; else that of the blocks' results."""
    normed = all(each.norm and each.norm_after for layer in spec.layers for each in layer)
    return spec.embedding_scale if normed else spec.block_scale


def _load(sublayer: Sublayer, layout: BlockLayout, builder: Builder) -> _Sublayer:
    after = _writing_norm(sublayer.norm_after, builder) if sublayer.norm_after else None
    block = BLOCKS[type(layout)](layout, builder)
    before = _reading_norm(sublayer.norm, builder) if sublayer.norm else None
    name = sublayer.stream_scale
    scale = float(builder.loader.tensors.view(builder.prefix + name, 1)) if name else None
    return _Sublayer(before, block, after, scale)


def _reading_norm(name: str, builder: Builder) -> Norm:
    norm = builder.norm(name, builder.spec.width)
    return replace(norm, eps=norm.eps / _unit(builder.spec) ** 2)


def _writing_norm(name: str, builder: Builder) -> Norm:
    norm = builder.norm(name, builder.spec.width)
    return replace(norm, weight=norm.weight * builder.spec.block_scale / _unit(builder.spec))
