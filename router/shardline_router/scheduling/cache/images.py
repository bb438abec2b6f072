"""Which images' embeddings one replica holds. Shards keep each until they are told to drop it."""

from collections import OrderedDict

from shardline_router.request import ImageRun
from shardline_router.scheduling.plan import Plan


class ImageCache:
    def __init__(self, size: int) -> None:
        self.size = size  # in tokens
        self.used = 0
        # By key, least recently used first: a run's length, and the last step that read it.
        self._held: OrderedDict[bytes, tuple[int, int]] = OrderedDict()

    def __contains__(self, run: ImageRun) -> bool:
        return run.key in self._held

    def hold(self, run: ImageRun, plan: Plan) -> bool:
        """For that step, which encodes it if need be. False if the step's other runs fill it."""
        length = len(run.places)
        if run not in self:
            needed = sum(tokens for tokens, step in self._held.values() if step == plan.id)
            if needed + length > self.size:
                return False
            while self.used + length > self.size:
                key, (tokens, _) = self._held.popitem(last=False)
                plan.dropped_runs.append(key)
                self.used -= tokens
            plan.encodes.append(run)
            self.used += length
        self._held[run.key] = length, plan.id
        self._held.move_to_end(run.key)
        return True
