"""The layers of a decoder or of an encoder, and the norm after them.

The whole residual stream runs smaller by `unit`, so that one scale need not be applied. The norms
that write to it shrink their weights to match, and those that read it their epsilon. That is the
same function with fewer operations, and further from float16's limit.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_checkpoint.blocks.base import BlockLayout
from shardline_checkpoint.families.spec import DecoderSpec, Sublayer
from shardline_checkpoint.model_layout import Layout
from shardline_shards.backends.base import Norm
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks import BLOCKS
from shardline_shards.models.blocks.base import Block, Builder


@dataclass(frozen=True, slots=True)
class _Sublayer:
    norm: Norm | None
    block: Block
    norm_after: Norm | None
    stream_scale: float | None


class Stack:
    def __init__(self, layout: Layout, builder: Builder) -> None:
        spec = builder.spec
        self._backend, self._combine = builder.backend, builder.combine
        self.unit = _unit(spec)
        builders = (replace(builder, prefix=slicer.prefix) for slicer in layout.slicers)
        self._layers = [
            [_load(*pair, own) for pair in zip(layer, blocks, strict=True)]
            for layer, blocks, own in zip(spec.layers, layout.layers, builders, strict=True)
        ]
        self.blocks = [sublayer.block for layer in self._layers for sublayer in layer]
        norm = _reading_norm(spec.names.final_norm, builder)
        self._final_norm = replace(norm, weight=norm.weight * spec.logit_scale)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Tensor:
        """The stream is always `x + residual`, which the next norm adds up."""
        for level, layer in enumerate(self._layers, 1):
            for sublayer in layer:
                x, residual = self._apply(sublayer, x, residual, batch)
            if (images := batch.images) and level < len(images.values):
                x = x.index_add(0, images.rows, images.values[level] / self.unit)
        return self._backend.add_norm(x, residual, self._final_norm)[0]

    def _apply(
        self, sublayer: _Sublayer, x: Tensor, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        backend = self._backend
        if sublayer.norm is not None:
            x, residual = backend.add_norm(x, residual, sublayer.norm)
        else:
            x = residual = x if residual is None else backend.add_gated(residual, x)
        x = sublayer.block(x, batch)
        if not sublayer.block.is_whole:
            x = self._combine(x)
        if sublayer.norm_after is not None:
            x = backend.add_norm(x, None, sublayer.norm_after)[0]
        if sublayer.stream_scale is None:
            return x, residual
        return backend.multiply(backend.add_gated(residual, x), sublayer.stream_scale), None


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
