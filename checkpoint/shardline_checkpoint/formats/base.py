"""What is known of a weight format without reading a tensor."""

from dataclasses import dataclass
from importlib.util import find_spec

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.layout import Projection

FLOAT32 = 4  # bytes; biases, scales and norms are kept in this type


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """As it stands, unquantised floats. Each other format is a subclass."""

    name: str | None = None  # as --quantize and /info spell it
    marker: str = ".weight"  # ends the name of a tensor that each matrix saved this way has
    saved: bool = False  # the checkpoint is already quantised
    packages: tuple[str, ...] = ()
    group_size: int = 1  # inputs that no cut may part, since they share a scale
    alternative: str = "no quantisation"  # what to advise where the groups do not fit
    tolerance: float = 0  # of the self-check, where a product may round its activations too
    graphs_by_default: bool = True

    def matrix_bytes(self, rows: int, columns: int, float_size: int) -> int:
        """The memory that a slice holds. `float_size` is the bytes of one --dtype value."""
        return rows * columns * float_size

    def missing_packages(self, *more: str) -> list[str]:
        return [name for name in (*self.packages, *more) if find_spec(name) is None]

    def check_cut(self, projection: Projection) -> None:
        """Refuse a slice that would cut a group, since its weights would then differ."""
        name, columns = projection.pieces[0].name, projection.columns
        rule = f"Weights in {self.name} come in blocks of {self.group_size}"
        if projection.inputs % self.group_size:
            raise SetupError(
                f"{rule}, but the rows of {name} have {projection.inputs} values. "
                f"Use {self.alternative}."
            )
        if columns.start % self.group_size or columns.stop % self.group_size:
            raise SetupError(
                f"{rule}, and this many shards would cut {name} inside one. "
                f"Lower --num-shard, or use {self.alternative}."
            )


FLOATS = WeightFormat()
