"""The slice of each checkpoint tensor that one rank holds. Sizing and loading both follow it.

A pair of projections is split by rows and then by columns, so the ranks' results add up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shardline_checkpoint.families.spec import DecoderSpec, LayerSpec
from shardline_checkpoint.split import scaled, shifted, split, split_heads

# What a matrix is for decides whether it is quantised. An embedding that is also the head is a
# "head". A router and a table of positions are "other".
Role = Literal["layer", "head", "embedding", "other"]


@dataclass(frozen=True)
class Piece:
    """Some rows of a stored matrix."""

    name: str
    outputs: int  # of the whole matrix
    rows: range


@dataclass(frozen=True)
class Projection:
    """One matrix of the backend: its pieces stacked, and cut to `columns`."""

    pieces: tuple[Piece, ...]
    inputs: int  # of the whole matrix
    columns: range
    biased: bool = False
    gated: bool = False
    role: Role = "other"
    transposed: bool = False

    @property
    def rows(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    @property
    def adds_bias(self) -> bool:
        """Of the ranks whose results are summed, only the first adds the bias."""
        return self.biased and self.columns.start == 0


@dataclass(frozen=True)
class LayerLayout:
    prefix: str
    qkv: Projection
    out: Projection
    mlps: tuple[tuple[Projection, Projection], ...]  # up and down; one pair for each expert
    router: Projection | None


class Layout:
    def __init__(self, spec: DecoderSpec, rank: int, ranks: int, group_size: int = 1) -> None:
        self._spec, self._rank, self._ranks, self._group_size = spec, rank, ranks, group_size
        names = spec.names
        self.share = split_heads(spec.heads, spec.kv_heads, spec.head_size, ranks, group_size)[rank]
        self.vocabulary = split(spec.vocab_size, ranks)  # of every rank
        tokens = (spec.vocab_size, spec.width, self.vocabulary[rank])
        self.embedding = table(names.embedding, *tokens, "head" if spec.tied else "embedding")
        self.head = table(names.head, *tokens, "head")
        self.positions = (
            table(names.positions, spec.max_positions, spec.width) if names.positions else None
        )
        self.layers = [
            self._layer(f"{names.layers}.{i}.", layer) for i, layer in enumerate(spec.layers)
        ]

    def projections(self) -> Iterator[Projection]:
        """Every matrix that the rank holds."""
        yield self.embedding
        if not self._spec.tied:
            yield self.head
        if self.positions:
            yield self.positions
        for layer in self.layers:
            yield from (layer.qkv, layer.out, *(half for mlp in layer.mlps for half in mlp))
            if layer.router:
                yield layer.router

    def cache_values_per_token(self) -> int:
        return 2 * len(self.layers) * len(self.share.kv_heads) * self._spec.head_size

    def _layer(self, prefix: str, layer: LayerSpec) -> LayerLayout:
        spec, names, size = self._spec, self._spec.names, self._spec.head_size
        queries = (spec.heads * size, scaled(self.share.heads, size))
        keys = (spec.kv_heads * size, scaled(self.share.kv_heads, size))
        qkv = self._by_rows([prefix + n for n in names.qkv], [queries, keys, keys], spec.qkv_bias)
        out = self._by_columns(prefix + names.out, *queries, spec.out_bias)
        if layer.experts is None:
            mlp = self._mlp([prefix + n for n in names.up], prefix + names.down, layer.mlp_width)
            return LayerLayout(prefix, qkv, out, (mlp,), None)
        experts = tuple(
            self._mlp(
                [prefix + name.format(expert) for name in names.expert_up],
                prefix + names.expert_down.format(expert),
                layer.mlp_width,
            )
            for expert in range(layer.experts.count)
        )
        router = table(prefix + names.router, layer.experts.count, spec.width)
        return LayerLayout(prefix, qkv, out, experts, router)

    def _mlp(self, up: Sequence[str], down: str, width: int) -> tuple[Projection, Projection]:
        own = split(width, self._ranks, self._group_size)[self._rank]
        part, biased = (width, own), self._spec.mlp_bias
        return (
            self._by_rows(up, [part] * len(up), biased, gated=len(up) == 2),
            self._by_columns(down, *part, biased),
        )

    def _by_rows(
        self,
        names: Sequence[str],
        parts: Sequence[tuple[int, range]],
        biased: bool,
        gated: bool = False,
    ) -> Projection:
        """Each part is its whole height and this rank's rows. Parts of one name lie end to end."""
        heights = dict.fromkeys(names, 0)
        placed = []
        for name, (height, rows) in zip(names, parts, strict=True):
            placed.append((name, shifted(rows, heights[name])))
            heights[name] += height
        pieces = tuple(Piece(name, heights[name], rows) for name, rows in placed)
        width, transposed = self._spec.width, self._spec.names.transposed
        return Projection(
            pieces, width, range(width), biased, gated, role="layer", transposed=transposed
        )

    def _by_columns(self, name: str, inputs: int, columns: range, biased: bool) -> Projection:
        width, transposed = self._spec.width, self._spec.names.transposed
        pieces = (Piece(name, width, range(width)),)
        return Projection(pieces, inputs, columns, biased, role="layer", transposed=transposed)


def table(
    name: str, outputs: int, inputs: int, rows: range | None = None, role: Role = "other"
) -> Projection:
    """Whole rows of a matrix; all of them by default."""
    pieces = (Piece(name, outputs, rows or range(outputs)),)
    return Projection(pieces, inputs, range(inputs), role=role)
