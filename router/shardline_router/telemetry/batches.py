"""A replica's steps, joined into the batches that traces link to."""

from shardline_router.scheduling.plan import Plan
from shardline_router.telemetry.request_trace import BatchSpan


class BatchSpans:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._latest: tuple[Plan, BatchSpan] | None = None  # with its first step

    def note_step(self, plan: Plan, began: float, ended: float) -> BatchSpan | None:
        """Lengthen the latest batch, or begin another and return it."""
        if self._latest:
            first, batch = self._latest
            if (first.method, first.sequences) == (plan.method, plan.sequences) and not batch.span:
                batch.ended = ended
                batch.steps += 1
                return None
        facts = {"method": plan.method, "sequences": len(plan.sequences), "replica": self._replica}
        batch = BatchSpan(facts, began, ended)
        self._latest = plan, batch
        return batch
