"""Where a request's time goes. It is in exactly one stage at a time, so the stages add up."""

from collections.abc import Mapping
from enum import StrEnum


class Stage(StrEnum):
    VALIDATION = "validation"
    # In the queue, by what holds back its head.
    QUEUE_BATCH_SIZE = "queue_batch_size"
    QUEUE_KV_MEMORY = "queue_kv_memory"
    QUEUE_STATE_MEMORY = "queue_state_memory"
    QUEUE_CONCAT_POLICY = "queue_concat_policy"
    QUEUE_SHARE = "queue_share"  # another key is next, or holds places that are owed to this one
    QUEUE_ADAPTER = "queue_adapter"  # running sequences use the adapters in every slot
    QUEUE_PAUSED = "queue_paused"  # by /pause, or while the weights change
    QUEUE_DELAY = "queue_delay"
    QUEUE_STEP = "queue_step"  # nothing but the running step, as admission comes between steps
    QUEUE_RESTART = "queue_restart"
    PREFILL_WAIT = "prefill_wait"  # it has a place, but others have the step's prefill budget
    IMAGE_ENCODING = "image_encoding"  # a step encodes its images, and computes their tokens
    PREFILL = "prefill"
    DECODE = "decode"
    # Each of these two lasts until the next token, so it includes the recomputing.
    PREEMPTED = "preempted"
    RESTART = "restart"
    PAUSED = "paused"
    COMPUTE = "compute"  # a batch of rows, or a pipeline's own Python
    OVERHEAD = "overhead"  # a declared pipeline's time between its steps
    DELIVERY = "delivery"

    def __init__(self, name: str) -> None:
        self.in_queue = name.startswith("queue_")


GENERATION_STAGES = tuple(each for each in Stage if each not in (Stage.COMPUTE, Stage.OVERHEAD))


class Timeline:
    __slots__ = ("_seconds", "_since", "stage")

    def __init__(self, stage: Stage, now: float) -> None:
        self.stage = stage
        self._since = now
        self._seconds: dict[Stage, float] = {}

    def enter(self, stage: Stage, now: float) -> None:
        """A moment before the present stage began is taken as that beginning."""
        now = max(now, self._since)
        self._seconds[self.stage] = self._seconds.get(self.stage, 0.0) + now - self._since
        self.stage = stage
        self._since = now

    def seconds(self, now: float) -> dict[Stage, float]:
        present = self._seconds.get(self.stage, 0.0) + now - self._since
        return {**self._seconds, self.stage: present}

    def skip(self, now: float, spent: Mapping[Stage, float]) -> None:
        """Move on to `now`, when the time between went as `spent` says and not in this stage."""
        for stage, seconds in spent.items():
            self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds
        self._since = now
