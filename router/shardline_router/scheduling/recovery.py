"""What follows when a replica dies: whom to blame, and whether to try again."""

from typing import NamedTuple

from shardline_router.scheduling.batcher import Batcher, Job, Payload
from shardline_router.scheduling.replica import Replica
from shardline_router.scheduling.sequence import Sequence

RESTART_WINDOW = 600.0  # seconds
SMALLEST_PREFILL = 16  # tokens; a step this small that runs out of memory is a plain crash


class Verdict(NamedTuple):
    restart: bool
    culprit: Sequence | None = None  # it crashed the shards alone, and has been removed


class Crash(NamedTuple):
    when: float
    replica: object
    present: list[object]  # the requests that it was working on


class Recovery:
    """A sequence that was in two crashes without getting further is a suspect, and runs alone.

    Each replica has its own restarts. A crash does not count while a suspect that was in it awaits
    its trial, nor after that suspect has been found guilty.
    """

    def __init__(self, max_restarts: int) -> None:
        self.epoch = 0  # counts the replicas that have died
        self._max_restarts = max_restarts
        self._crashes: list[Crash] = []

    def judge(self, replica: Replica, now: float, *, out_of_memory: bool) -> Verdict:
        """Close a replica whose shards last worked at `now`."""
        chunks = max((plan.prefill_tokens for plan in replica.in_flight), default=0)
        present = {sequence for plan in replica.in_flight for sequence in plan.sequences}
        culprit = None
        if out_of_memory and chunks > SMALLEST_PREFILL:
            # One small step that fails by bad luck must not cripple all that follow.
            replica.prefill_tokens = max(chunks // 2, replica.prefill_tokens // 8, SMALLEST_PREFILL)
        else:
            self._crashes.append(Crash(now, replica, [sequence.request for sequence in present]))
            culprit = self._blame(present)
        if culprit:
            replica.remove(culprit)
            culprit.end(now)
        replica.close(now)
        suspects: list[object] = [member.request for member in replica.members if member.suspect]
        return Verdict(
            self._end_epoch(replica, now, suspects, culprit and culprit.request), culprit
        )

    def judge_batch(
        self, batcher: Batcher[Payload], worker: int, now: float, *, out_of_memory: bool
    ) -> tuple[bool, Job[Payload] | None]:
        """The same for an encoder: whether to restart, and the culprit, which has been removed."""
        batcher.up[worker] = False
        batch = batcher.running.get(worker)
        parts = batcher.retry(worker, now)
        if out_of_memory and batch and batch.rows > 1:
            batcher.shrink(batch.tokens // 2)
            return self._end_epoch(worker, now, [], None), None
        self._crashes.append(Crash(now, worker, [part.job for part in parts]))
        culprit = next((part.job for part in parts if part.alone), None)
        for part in parts:
            part.crashes += 1
            part.alone = part.crashes >= 2
        if culprit:
            batcher.cancel(culprit, now)
        suspects: list[object] = [part.job for part in parts if part.alone]
        return self._end_epoch(worker, now, suspects, culprit), culprit

    def _end_epoch(
        self, replica: object, now: float, suspects: list[object], guilty: object
    ) -> bool:
        """Return whether the replica has a restart left."""
        self.epoch += 1
        self._crashes = [
            crash
            for crash in self._crashes
            if now - crash.when < RESTART_WINDOW and not any(r is guilty for r in crash.present)
        ]
        on_trial = set(map(id, suspects))
        counted = sum(
            crash.replica == replica and on_trial.isdisjoint(map(id, crash.present))
            for crash in self._crashes
        )
        return self._max_restarts >= max(counted, 1)

    @staticmethod
    def _blame(present: set[Sequence]) -> Sequence | None:
        culprit = None
        for sequence in present:
            if sequence.ended:
                continue
            if sequence.suspect and len(present) == 1:
                culprit = sequence
            sequence.crashes += 1
            reached = len(sequence.tokens) + max(sequence.scheduled + sequence.drafted, 1)
            sequence.cleared_at = max(sequence.cleared_at, reached)
        return culprit
