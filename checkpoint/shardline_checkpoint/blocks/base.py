"""What sizing and loading need to know of any block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from shardline_checkpoint.layout import Projection, Slicer


class BlockLayout(ABC):
    """One rank's share of a block."""

    @abstractmethod
    def projections(self) -> Iterable[Projection]:
        """Every matrix that the rank holds."""

    def active_projections(self) -> Iterable[Projection]:
        """Those by which one token is multiplied."""
        return (each for each in self.projections() if each.role != "embedding")

    def vector_values(self) -> int:
        """The float32 values that it holds besides, such as its own norms' weights."""
        return 0

    def derived_values(self) -> int:
        """Those of the unquantised matrices that it works out from the checkpoint's."""
        return 0

    def cache(self) -> tuple[int | None, int] | None:
        """How many tokens it keeps, if not all, and the values that it keeps for each."""
        return None

    def state_bytes(self) -> int:
        """The recurrent state that it keeps for one sequence."""
        return 0


class BlockSpec(ABC):
    """A block's shape, and its tensors' names within a layer, without `.weight`.

    The default names are Llama's. Where a tuple repeats one, that matrix holds the parts in order.
    """

    @property
    def has_experts(self) -> bool:
        return False

    @abstractmethod
    def layout(self, slicer: Slicer) -> BlockLayout: ...
