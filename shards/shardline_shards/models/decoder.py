"""The one native decoder. A family is a spec; nothing here names one."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.model_layout import Layout
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.cache import Caches
from shardline_shards.layers.positions import PositionTables
from shardline_shards.models.base import Model
from shardline_shards.models.blocks.base import Builder, CachingBlock, RecurrentBlock
from shardline_shards.models.blocks.cross_attention import CrossAttentionBlock
from shardline_shards.models.stack import Stack
from shardline_shards.weights.adapters import AdaptingLoader
from shardline_shards.weights.loader import Loader


class Decoder(Model):
    impl = "native"
    bit_exact = True
    replayable = True

    def __init__(self, spec: DecoderSpec, loader: Loader, collectives: Collectives) -> None:
        self._spec, self._backend, self._collectives = spec, loader.backend, collectives
        ranks = collectives.rank, collectives.size
        layout = Layout(spec, *ranks, loader.format.group_size, loader.backend.gathers)
        top = Builder(spec, loader, collectives, self.embed, layout.stream)
        self._load_ends(layout, top)
        self._stack = Stack(layout, top)
        self._encoder: Stack | None = None
        if spec.encoder and layout.encoder:
            self._encoder = Stack(layout.encoder, replace(top, spec=spec.encoder))
            self.has_encoder = True
        self._embedding_scale = spec.embedding_scale / self._stack.unit

        self.adapters = loader.adapters if isinstance(loader, AdaptingLoader) else None
        self.vocab_size = spec.vocab_size
        self.weight_bytes = loader.bytes_held
        blocks = (self._encoder.blocks if self._encoder else []) + self._stack.blocks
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
        for block in self._stack.blocks:
            block.warm_up()

    def forward(self, batch: Batch) -> Tensor:
        if self.adapters:
            self.adapters.slots = batch.adapter_slots
        if not (self._encoder and (halves := batch.halves)):
            return self._run(self._stack, batch)
        encoded = self._run(self._encoder, halves.source)
        for block in self._stack.blocks:
            if isinstance(block, CrossAttentionBlock):
                block.store(encoded, halves.source)
        hidden = encoded.new_zeros(len(batch.token_ids), self._spec.width)
        if halves.target:
            hidden.index_copy_(0, halves.target_rows, self._run(self._stack, halves.target))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._backend.linear(hidden, self._head)
        logits = self._collectives.gather_columns(own, self._vocabulary).float()
        cap = self._spec.logit_cap
        return logits if cap is None else self._backend.soft_cap(logits.contiguous(), cap)

    def _load_ends(self, layout: Layout, builder: Builder) -> None:
        """These are the largest, so they go first, while there is most room for loading's copy."""
        self._vocabulary = layout.vocabulary
        self._embedding, self._head = builder.loader.embedding_and_head(
            layout.embedding, layout.head, builder.spec.tied
        )
        self._positions = builder.matrix(layout.positions) if layout.positions else None

    def _run(self, stack: Stack, batch: Batch) -> Tensor:
        backend, residual = self._backend, None
        if batch.images and self._spec.vision:
            ids = batch.token_ids.index_fill(0, batch.images.rows, self._spec.vision.pad_id)
            batch = replace(batch, token_ids=ids)
        x = self._collectives.sum(self.embed(batch))
        if self._embedding_scale != 1:
            x = backend.multiply(x, self._embedding_scale)
        if self._positions is not None:
            residual = backend.embed(batch.positions, self._positions)
        return stack(x, residual, batch)

    def embed(self, batch: Batch) -> Tensor:
        """This rank's term of the embeddings, unscaled."""
        rank = self._collectives.rank
        x = self._backend.embed(batch.token_ids, self._embedding, self._vocabulary[rank].start)
        if images := batch.images:  # they are not scaled as tokens are, and one rank adds them
            own = images.values[0] * ((rank == 0) / self._spec.embedding_scale)
            x.index_copy_(0, images.rows, own)
        return x
