"""One log line for each request that ends."""

import asyncio
import logging
from time import time

from shardline_router.telemetry.request_trace import Report, RequestTrace, summary

log = logging.getLogger(__name__)

LONGEST_HOLD = 0.25  # seconds
MOST_HELD = 32  # lines; writing them keeps the streams waiting


class RequestLog:
    """A line after a quiet spell is written at once. Those that follow it closely are held and
    written together, at half the cost, because the code that writes them is then in the cache.
    """

    def __init__(self) -> None:
        self._held: list[tuple[float, RequestTrace, Report, str | None]] = []
        self._holding = False
        self._closed = False

    def add(self, trace: RequestTrace, report: Report, trace_id: str | None) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        self._held.append((time(), trace, report, trace_id))
        if self._closed or len(self._held) == MOST_HELD:
            self._write()
        elif not self._holding:
            self._write_and_hold()

    def close(self) -> None:
        """Hold nothing from now on."""
        self._closed = True
        self._write()

    def _write_and_hold(self) -> None:
        self._holding = bool(self._held)
        if self._holding:
            asyncio.get_running_loop().call_later(LONGEST_HOLD, self._write_and_hold)
            self._write()

    def _write(self) -> None:
        held, self._held = self._held, []
        for ended, trace, report, trace_id in held:
            ids = {"trace_id": trace_id, "caller_id": trace.client_headers.get("x-request-id")}
            fields = summary(trace, report) | {name: id for name, id in ids.items() if id}
            log.info("Request", extra={"fields": fields, "happened": ended})
