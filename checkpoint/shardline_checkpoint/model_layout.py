"""One rank's share of a whole decoder."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.layout import Projection, Slicer, table
from shardline_checkpoint.split import split


class Layout:
    def __init__(
        self, spec: DecoderSpec, rank: int, ranks: int, group_size: int = 1, gathers: bool = False
    ) -> None:
        self._spec, names, gathers = spec, spec.names, gathers and ranks > 1
        self.slicers = [
            Slicer(
                rank=rank,
                ranks=ranks,
                group_size=1 if gathers else group_size,  # no group is then cut
                width=spec.width,
                prefix=names.layer(i),
                transposed=names.transposed,
                gathers=gathers,
            )
            for i in range(len(spec.layers))
        ]
        self.layers = [
            [sublayer.block.layout(slicer) for sublayer in layer]
            for layer, slicer in zip(spec.layers, self.slicers, strict=True)
        ]
        cuts = rank, ranks, group_size, gathers
        self.encoder = Layout(spec.encoder, *cuts) if spec.encoder else None
        # Of every rank: its columns of a block's result, unless results are summed.
        self.stream = self.slicers[0].shares(spec.width) if gathers else []
        layers = [*(self.encoder.layers if self.encoder else ()), *self.layers]
        self._blocks = [block for layer in layers for block in layer]
        self.vocabulary = split(spec.vocab_size, ranks)  # of every rank
        tokens = (spec.vocab_size, spec.width, self.vocabulary[rank])
        self.embedding = table(names.embedding, *tokens, "head" if spec.tied else "embedding")
        self.head = table(names.head, *tokens, "head")
        self.positions = (
            table(names.positions, spec.max_positions or 0, spec.width) if names.positions else None
        )
        self.fusion: list[Projection] = []  # whole on every rank, in its two halves
        if names.fusion:
            both, width = table(names.fusion.matrix, spec.width, 2 * spec.width), spec.width
            self.fusion = [replace(both, columns=range(at, at + width)) for at in (0, width)]

    def projections(self) -> Iterator[Projection]:
        """Every matrix that the rank holds."""
        tables = [self.embedding] if self._spec.tied else [self.embedding, self.head]
        yield from self.fusion or tables
        if self.positions:
            yield self.positions
        for block in self._blocks:
            yield from block.projections()

    def decode_projections(self) -> Iterator[Projection]:
        """Those that a step of one token reads whole."""
        yield self.embedding if self._spec.tied else self.head
        for layer in self.layers:
            for block in layer:
                yield from block.active_projections()

    def activation_values(self) -> int:
        """For each token, at most: the stream, and all that the widest block takes and makes."""
        blocks = (block.active_projections() for block in self._blocks)
        widths = (sum(each.rows + len(each.columns) for each in block) for block in blocks)
        return 2 * self._spec.width + max(widths)

    def vector_values(self) -> int:
        """The float32 values that it holds besides."""
        spec = self._spec
        stacks = [spec.encoder, spec] if spec.encoder else [spec]
        sublayers = [each for stack in stacks for layer in stack.layers for each in layer]
        norms = len(stacks) + sum(bool(each.norm) + bool(each.norm_after) for each in sublayers)
        own = (norms + len(self.fusion)) * spec.width * (2 if spec.layer_norm else 1)
        return own + sum(block.vector_values() for block in self._blocks)

    def derived_values(self) -> int:
        return sum(block.derived_values() for block in self._blocks)

    def cache_values(self) -> Counter[int | None]:
        """The values that are cached for each token, by the window that keeps them."""
        values: Counter[int | None] = Counter()
        for window, count in filter(None, (block.cache() for block in self._blocks)):
            values[window] += count
        return values

    @property
    def state_bytes(self) -> int:
        """The recurrent state of one sequence."""
        return sum(block.state_bytes() for block in self._blocks)
