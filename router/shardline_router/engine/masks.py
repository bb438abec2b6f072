"""Computes grammar masks off the event loop. A sequence sits out steps until its mask is there."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shardline_router.engine.output import Output
from shardline_router.scheduling.sequence import Sequence

# Most masks take less than this. Holding the next step for them costs the others little, and
# saves a constrained sequence from missing every second step.
GRACE_SECONDS = 0.002
WORKERS = 4  # so that one slow grammar does not hold up the other constrained requests


class Masks:
    def __init__(
        self, on_ready: Callable[[], None], on_error: Callable[[Sequence, Exception], None]
    ) -> None:
        self._on_ready = on_ready
        self._on_error = on_error
        self._pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="masks")
        self._fresh: set[asyncio.Future[bytes]] = set()

    def request(self, sequence: Sequence, output: Output) -> None:
        """Start on the mask that follows the sequence's last token."""
        grammar = sequence.request.grammar
        assert grammar is not None
        last = sequence.tokens[-1] if sequence.generated else None

        def compute() -> bytes:
            output.guide = output.guide or grammar.start()
            return output.guide.next_mask(last)

        def settle(future: asyncio.Future[bytes]) -> None:
            self._fresh.discard(future)
            try:
                sequence.mask = future.result()
            except Exception as error:
                self._on_error(sequence, error)
            self._on_ready()

        future = asyncio.get_running_loop().run_in_executor(self._pool, compute)
        future.add_done_callback(settle)
        self._fresh.add(future)

    async def grace(self) -> None:
        """Wait briefly, once, for the masks that were just requested."""
        if self._fresh:
            fresh, self._fresh = self._fresh, set()
            await asyncio.wait(fresh, timeout=GRACE_SECONDS)
