"""What follows when a replica's shards die: whom to blame, and whether to try again."""

from collections.abc import Collection, Iterable
from typing import Generic, NamedTuple, Protocol

from shardline_router.scheduling.queue import AnyWaiter

RESTART_WINDOW = 600.0  # seconds


class Workload(Protocol[AnyWaiter]):
    """What one replica was working on, whatever the kind of model."""

    def running(self) -> Collection[AnyWaiter]:
        """What was in flight."""

    def shrink(self) -> bool:
        """Memory ran out. Lower the budget, if what was in flight can be made smaller."""

    def cancel(self, waiter: AnyWaiter, now: float) -> None: ...

    def close(self, now: float) -> Iterable[AnyWaiter]:
        """Return what will run again."""


class Verdict(NamedTuple, Generic[AnyWaiter]):
    restart: bool
    culprit: AnyWaiter | None = None  # it crashed the shards alone, and has been cancelled


class Crash(NamedTuple):
    when: float
    replica: object
    present: list[object]  # the requests that it was working on


class Recovery:
    """What was in two crashes without getting further is a suspect, and runs alone.

    Each replica has its own restarts. A crash does not count while a suspect that was in it awaits
    its trial, nor after that suspect has been found guilty.
    """

    def __init__(self, max_restarts: int) -> None:
        self.epoch = 0  # counts the crashes of all replicas
        self.max_restarts = max_restarts
        self._crashes: list[Crash] = []

    def judge(
        self, replica: Workload[AnyWaiter], now: float, *, out_of_memory: bool
    ) -> Verdict[AnyWaiter]:
        """Close a replica whose shards last worked at `now`."""
        self.epoch += 1
        present, culprit = replica.running(), None
        if not (out_of_memory and replica.shrink()):
            self._crashes.append(Crash(now, replica, [waiter.owner for waiter in present]))
            for waiter in present:
                if waiter.suspect and len(present) == 1 and not waiter.ended:
                    culprit = waiter
                waiter.note_crash()
        if culprit:
            replica.cancel(culprit, now)
        guilty = culprit and culprit.owner
        self._crashes = [
            crash
            for crash in self._crashes
            if now - crash.when < RESTART_WINDOW and not any(r is guilty for r in crash.present)
        ]
        on_trial = {id(waiter.owner) for waiter in replica.close(now) if waiter.suspect}
        counted = sum(
            crash.replica == replica and on_trial.isdisjoint(map(id, crash.present))
            for crash in self._crashes
        )
        return Verdict(self.max_restarts >= max(counted, 1), culprit)
