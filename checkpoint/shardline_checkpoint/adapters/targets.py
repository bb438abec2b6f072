"""Which of a model's matrices take adapters, and the room that those need."""

from collections.abc import Mapping

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.layout import Projection
from shardline_checkpoint.model_layout import Layout

HEAD = "lm_head"  # peft's name for it, even where it is saved as the embedding
RANK_STEP = 16  # a slot's rank is a multiple of it

Targets = Mapping[str, tuple[int, int]]  # each module's outputs and inputs


def modules_of(projection: Projection) -> tuple[str, ...]:
    """The module of each piece, or nothing if the matrix takes no adapters."""
    if projection.role == "head":
        return (HEAD,)
    names = tuple(piece.name for piece in projection.pieces)
    is_expert = ".experts." in names[0]  # it sees only some of a step's rows
    return names if projection.role == "layer" and not is_expert else ()


def targets_of(spec: DecoderSpec) -> Targets:
    return {
        module: (piece.outputs, projection.inputs)
        for projection in Layout(spec, 0, 1).projections()
        for module, piece in zip(modules_of(projection), projection.pieces, strict=False)
    }


def padded_rank(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP


def slot_values(layout: Layout, rank: int) -> int:
    """What one slot holds on one shard, for adapters of up to that rank."""
    adapted = filter(modules_of, layout.projections())
    return padded_rank(rank) * sum(len(p.pieces) * len(p.columns) + p.rows for p in adapted)
