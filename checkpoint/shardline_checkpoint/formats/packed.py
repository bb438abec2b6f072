"""A format whose matrices are held in one of the packed layouts."""

from dataclasses import dataclass

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout

UNQUANTIZED = "Use the unquantised checkpoint, with --quantize int4, int8 or fp8"
_GROUP_UNIT = 16  # the layouts' groups are multiples of this


@dataclass(frozen=True, kw_only=True)
class PackedFormat(WeightFormat):
    """Shards may cut its groups, since each part keeps a copy of the scale."""

    layout: PackedLayout  # as the config describes it; a matrix's own tensors may refine that
    saved: bool = True

    def layout_for(self, inputs: int) -> PackedLayout:
        return self.layout

    def matrix_bytes(self, rows: int, inputs: int, columns: range, float_size: int) -> int:
        return self.layout_for(inputs).cut(columns).nbytes(rows, len(columns))


def read_group_size(saved: Options, key: str, default: int | None = None) -> int | None:
    """None for a whole row, which configs spell -1."""
    if saved.raw(key) == -1 or (size := saved.optional(key, int) or default) is None:
        return None
    if size % _GROUP_UNIT:
        saved.refuse(key, f"a group must be a multiple of {_GROUP_UNIT} inputs. {UNQUANTIZED}")
    return size


def read_block(saved: Options, key: str) -> tuple[int, int] | None:
    """The rows and the columns that share a scale."""
    if not (block := saved.get(key, list, [])):
        return None
    if [type(size) for size in block] != [int, int] or min(block) < 1 or block[1] % _GROUP_UNIT:
        saved.refuse(key, f"a block must be some rows by a multiple of {_GROUP_UNIT} columns")
    return block[0], block[1]
