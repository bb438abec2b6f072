"""What follows when a shard group dies: whom to blame, and whether to try again."""

from typing import NamedTuple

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
        if out_of_memory and chunks > SMALLEST_PREFILL:
            group.prefill_tokens = max(chunks // 2, SMALLEST_PREFILL)
        else:
            self._counted[self.epoch] = now
            culprit = self._blame(group)
        if culprit:
            group.remove(culprit)
            culprit.end(now)
        group.close(now)
        self.epoch += 1
        excused = culprit.crashes if culprit else []
        self._counted = {
            epoch: when
            for epoch, when in self._counted.items()
            if now - when < RESTART_WINDOW and epoch not in excused
        }
        return Verdict(self._max_restarts >= max(len(self._counted), 1), culprit)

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
