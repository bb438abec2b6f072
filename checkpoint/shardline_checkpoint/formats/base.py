"""What is known of a weight format without reading a tensor."""

from dataclasses import dataclass
from importlib.util import find_spec

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.layout import Projection, Role

FLOAT32 = 4  # bytes; biases, scales and norms are kept in this type


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """As it stands, unquantised floats. Each other format is a subclass.

    A checkpoint has one format. If its matrices differ, `of` and `members` give theirs.
    """

    name: str | None = None  # as --quantize and /info spell it
    markers: tuple[str, ...] = (".weight",)  # a matrix saved this way has a tensor that ends in one
    saved: bool = False  # the checkpoint is already quantised
    packages: tuple[str, ...] = ()
    group_size: int = 1  # inputs that no cut may part, since they share a scale
    alternative: str = "no quantisation"  # what to advise where the groups do not fit
    head: "WeightFormat | None" = None  # what a head that is saved in floats becomes as it loads

    def of(self, name: str, role: Role) -> "WeightFormat":
        """The format of one matrix, as far as that is known without the checkpoint's tensors."""
        return self if role == "layer" else self.of_floats(role)

    def of_floats(self, role: Role) -> "WeightFormat":
        """The format of a matrix that this one leaves alone."""
        return self.head if self.head and role == "head" else FLOATS

    @property
    def members(self) -> tuple["WeightFormat", ...]:
        """The formats of the quantised matrices, apart from `head`."""
        return (self,) if self.name else ()

    def matrix_bytes(self, rows: int, inputs: int, columns: range, float_size: int) -> int:
        """The memory that a slice holds. `float_size` is the bytes of one --dtype value."""
        return rows * len(columns) * float_size

    def missing_packages(self) -> list[str]:
        return [name for name in self.packages if find_spec(name) is None]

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
