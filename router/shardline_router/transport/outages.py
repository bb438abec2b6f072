"""The replicas that have used up their restarts: set aside, and tried again ever more rarely."""

import math
from collections.abc import Callable, Sequence
from time import monotonic

from shardline_router.scheduling.recovery import RESTART_WINDOW

SET_ASIDE = "set aside"  # why a model is not ready, when all its replicas are
FIRST_BACK_OFF = 5.0  # seconds
LONGEST_BACK_OFF = 300.0


class Outages:
    """Of one model. A replica stays set aside until new shards of its own have passed the probe.

    `on_change` is given why the model cannot serve, or None once it can.
    """

    def __init__(self, model: str, replicas: int, on_change: Callable[[str | None], None]) -> None:
        self.model = model
        self.all_models: Sequence[Outages] = [self]  # of the server
        self._on_change = on_change
        self._retry_at: dict[int, float] = {}
        self._back_offs = [0.0] * replicas
        self._returned_at = [-math.inf] * replicas

    def __contains__(self, replica: int) -> bool:
        return replica in self._retry_at

    @property
    def is_total(self) -> bool:
        return len(self._retry_at) == len(self._back_offs)

    @property
    def nothing_can_serve(self) -> bool:
        return all(model.is_total for model in self.all_models)

    def begin(self, replica: int) -> float:
        """Return the seconds until it is tried again. They double until it stays up."""
        now = monotonic()
        if replica in self or now - self._returned_at[replica] < RESTART_WINDOW:
            self._back_offs[replica] = min(2 * self._back_offs[replica], LONGEST_BACK_OFF)
        else:
            self._back_offs[replica] = FIRST_BACK_OFF
        self._retry_at[replica] = now + self._back_offs[replica]
        if self.is_total and not self.nothing_can_serve:
            self._on_change(f"{self.model} is set aside, since its shards keep failing")
        return self._back_offs[replica]

    def end(self, replica: int) -> None:
        del self._retry_at[replica]
        self._returned_at[replica] = monotonic()
        self._on_change(None)

    def sentences(self) -> str:
        """For /ui, each with a space after it."""
        waits = {replica: due - monotonic() for replica, due in sorted(self._retry_at.items())}
        return "".join(
            f"Replica {replica} is set aside after more crashes than --max-restarts, and "
            + (f"is tried again in {math.ceil(wait)} s. " if wait > 0 else "is being tried again. ")
            for replica, wait in waits.items()
        )
