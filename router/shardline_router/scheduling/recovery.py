"""What follows when a shard group dies: whom to blame, and whether to try again."""

from collections.abc import Collection
from typing import NamedTuple

from shardline_router.scheduling.batcher import Batcher, Job, Payload
from shardline_router.scheduling.group import Group
from shardline_router.scheduling.sequence import Sequence

RESTART_WINDOW = 600.0  # seconds
SMALLEST_PREFILL = 16  # tokens; a step this small that runs out of memory is a plain crash


class Verdict(NamedTuple):
    restart: bool
    culprit: Sequence | None = None  # it crashed the shards alone, and has been removed


class Recovery:
    """A sequence that was in two crashes without getting further is a suspect, and runs alone."""

    def __init__(self, max_restarts: int) -> None:
        self.epoch = 0  # counts the groups that have died
        self._max_restarts = max_restarts
        self._counted: dict[int, float] = {}  # when each epoch died

    def judge(self, group: Group, now: float, *, out_of_memory: bool) -> Verdict:
        """Close a group whose shards last worked at `now`."""
        chunks = max((plan.prefill_tokens for plan in group.in_flight), default=0)
        culprit = None
        if shrinks := out_of_memory and chunks > SMALLEST_PREFILL:
            group.prefill_tokens = max(chunks // 2, SMALLEST_PREFILL)
        else:
            culprit = self._blame(group)
        if culprit:
            group.remove(culprit)
            culprit.end(now)
        group.close(now)
        excused = culprit.crashes if culprit else ()
        return Verdict(self._end_epoch(now, counts=not shrinks, excused=excused), culprit)

    def judge_batch(
        self, batcher: Batcher[Payload], worker: int, now: float, *, out_of_memory: bool
    ) -> tuple[bool, Job[Payload] | None]:
        """The same for an encoder: whether to restart, and the culprit, which has been removed."""
        batcher.up[worker] = False
        batch = batcher.running.get(worker)
        parts = batcher.retry(worker, now)
        if out_of_memory and batch and batch.rows > 1:
            batcher.shrink(batch.tokens // 2)
            return self._end_epoch(now, counts=False, excused=()), None
        culprit = next((part for part in parts if part.alone), None)
        for part in parts:
            part.crashes.append(self.epoch)
            part.alone = len(part.crashes) >= 2
        if culprit:
            batcher.cancel(culprit.job, now)
        excused = culprit.crashes if culprit else ()
        return self._end_epoch(now, counts=True, excused=excused), culprit.job if culprit else None

    def _end_epoch(self, now: float, *, counts: bool, excused: Collection[int]) -> bool:
        """Return whether a restart is left. `excused` are the crashes that a culprit explains."""
        if counts:
            self._counted[self.epoch] = now
        self.epoch += 1
        self._counted = {
            epoch: when
            for epoch, when in self._counted.items()
            if now - when < RESTART_WINDOW and epoch not in excused
        }
        return self._max_restarts >= max(len(self._counted), 1)

    def _blame(self, group: Group) -> Sequence | None:
        present = {sequence for plan in group.in_flight for sequence in plan.sequences}
        culprit = None
        for sequence in present:
            if sequence.ended:
                continue
            if sequence.suspect and len(present) == 1:
                culprit = sequence
            sequence.crashes.append(self.epoch)
            reached = len(sequence.tokens) + max(sequence.promised + sequence.drafted, 1)
            sequence.cleared_at = max(sequence.cleared_at, reached)
        return culprit
