"""When waiting sequences join running ones: TGI's concat policy."""

from typing import Literal, NamedTuple

from shardline_router.scheduling.sequence import Sequence

ConcatReason = Literal["backpressure", "wait_exceeded"]


class Admission(NamedTuple):
    sequences: list[Sequence]
    concat: ConcatReason | None  # None if nothing was running


class ConcatPolicy:
    """Each prefill slows the running streams, so newcomers join in groups, or after a while."""

    def __init__(self, waiting_served_ratio: float, max_waiting_tokens: int) -> None:
        self.ratio = waiting_served_ratio
        self.patience = max_waiting_tokens
        self.steps_since_admission = 0

    @property
    def reason(self) -> ConcatReason:
        return "wait_exceeded" if self.steps_since_admission >= self.patience else "backpressure"

    def minimum(self, running: int, free_places: int) -> int:
        """The fewest sequences that may join now."""
        if self.reason == "wait_exceeded":
            return 0
        return min(int(running * self.ratio), free_places)
