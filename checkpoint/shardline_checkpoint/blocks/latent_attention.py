"""DeepSeek's attention, whose cache holds one short vector a token, for all the heads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.families.rope import Rope
from shardline_checkpoint.layout import Projection, Slicer
from shardline_checkpoint.split import scaled, split_heads


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """A head's query is `plain_size` values and then `rope_size` that turn. Its key's plain part
    and its value are projections of the latent, and all heads share the key's turning part.
    """

    heads: int
    query_rank: int | None  # None: queries are one projection and not two
    latent_size: int
    plain_size: int
    rope_size: int
    value_size: int
    scale: float
    rope: Rope
    biased: bool = False

    def layout(self, slicer: Slicer) -> "LatentAttentionLayout":
        heads, latent, rank = self.heads, self.latent_size, self.query_rank
        shares = split_heads(heads, heads, self.value_size, slicer.ranks, slicer.group_size)
        own = shares[slicer.rank].heads

        def by_heads(name: str, size: int, inputs: int | None) -> Projection:
            rows = (heads * size, scaled(own, size))
            return slicer.by_rows([f"self_attn.{name}"], [rows], inputs=inputs)

        query_size = self.plain_size + self.rope_size
        queries = [by_heads("q_b_proj" if rank else "q_proj", query_size, rank)]
        if rank:
            whole = [(rank, range(rank))]
            queries.insert(0, slicer.by_rows(["self_attn.q_a_proj"], whole, self.biased))
        rows = [*(latent + i for i in self.rope.order(self.rope_size)), *range(latent)]
        key = slicer.piece("self_attn.kv_a_proj_with_mqa", len(rows), rows)
        expansion = by_heads("kv_b_proj", self.plain_size + self.value_size, latent)
        results = [scaled(share.heads, self.value_size) for share in shares]
        return LatentAttentionLayout(
            self,
            len(own),
            tuple(queries),
            slicer.stacked([key], self.biased),
            replace(expansion, role="other"),
            slicer.second("self_attn.o_proj", results, self.biased),
        )


@dataclass(frozen=True)
class LatentAttentionLayout(BlockLayout):
    spec: LatentAttentionSpec
    heads: int
    queries: tuple[Projection, ...]
    key: Projection  # its turning part, and then the latent
    expansion: Projection  # it is held unquantised, as two matrices for each head
    out: Projection

    def projections(self) -> Iterable[Projection]:
        return *self.queries, self.key, self.out

    def vector_values(self) -> int:
        return (self.spec.query_rank or 0) + self.spec.latent_size

    def derived_values(self) -> int:
        spec = self.spec
        into = (spec.rope_size + spec.latent_size) * (spec.plain_size + spec.rope_size)
        return self.heads * (into + spec.value_size * spec.latent_size)

    def cache(self) -> tuple[None, int]:
        return None, self.spec.rope_size + self.spec.latent_size
