"""The limits on one TCP connection, which ASGI cannot see: time, the head's size, and numbers.

uvicorn has no public hook for them, so this overrides its protocol's own methods, and
pyproject.toml holds it to one minor version.
"""

import asyncio
import socket
from http import HTTPStatus
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from shardline_router.config import ApiConfig
from shardline_router.http import bounds
from shardline_router.http.wire import dump

OVER_LIMIT = "shardline.over_limit"  # in a scope: its connection is beyond --max-connections

SPARE_CONNECTIONS = 256  # beyond the limit, kept only to answer a probe or send a refusal
_SEND_BUFFER_BYTES = 128 * 1024  # the kernel's own would hide a stalled reader for megabytes
_PROGRESS_CHECKS = 4  # in one --send-timeout


class ConnectionLimiter:
    """The open connections of one listener."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._admitted: set[Connection] = set()
        self._spare: dict[Connection, None] = {}  # oldest first

    def admit(self, connection: "Connection") -> bool:
        """Give the connection a place if there is one, or else keep it as a spare."""
        if connection in self._admitted or len(self._admitted) < self._limit:
            self._spare.pop(connection, None)
            self._admitted.add(connection)
            return True
        self._spare[connection] = None
        if len(self._spare) > SPARE_CONNECTIONS:  # the oldest goes, so a probe always gets in
            oldest = next(iter(self._spare))
            del self._spare[oldest]
            oldest.refuse(503, f"the server has {self._limit} open connections (--max-connections)")
        return False

    def forget(self, connection: "Connection") -> None:
        self._admitted.discard(connection)
        self._spare.pop(connection, None)


class Connection(HttpToolsProtocol):
    def __init__(
        self, api: ApiConfig, limiter: ConnectionLimiter, **uvicorn_arguments: Any
    ) -> None:
        super().__init__(**uvicorn_arguments)
        self._api = api
        self._limiter = limiter
        self._receive_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None
        self._head_bytes = 0  # of an unfinished head or trailer, which the parser would hoard
        self._cycles: list[RequestResponseCycle] = []  # several if the client pipelines

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # any unsent byte starts --send-timeout
        raw_socket = transport.get_extra_info("socket")
        raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._limiter.admit(self)
        self._start_receive_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.forget(self)
        _cancel(self._receive_timer)
        _cancel(self._send_timer)
        for cycle in self._unanswered():  # uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def refuse(self, status: int, message: str) -> None:
        """Close, with an answer unless one has begun."""
        if not self.transport.is_closing() and not any(c.response_started for c in self._cycles):
            phrase = HTTPStatus(status).phrase
            body = dump({"error": message, "error_type": phrase.lower().replace(" ", "_")})
            self.transport.write(
                f"HTTP/1.1 {status} {phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode()
                + body
            )
        for cycle in self._cycles:
            cycle.disconnected = True
        self.transport.close()

    # Receiving

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._receive_timer is None:
            self._start_receive_timer()
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except HttpParserError:
            self.refuse(400, "this is not an HTTP/1.1 request")
        else:
            self._refuse_long_head(self._head_bytes)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._cycles = self._unanswered()
        self._start_receive_timer()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self._cycles) >= bounds.PIPELINED:
            self.refuse(429, f"a connection may pipeline {bounds.PIPELINED} requests")
            raise HttpParserError  # so that the rest of these bytes is not parsed
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._refuse_long_head(size) or self._is_skipped():
            return
        admitted = self._limiter.admit(self)
        self.scope[OVER_LIMIT] = not admitted  # type: ignore[literal-required]
        super().on_headers_complete()
        self.cycle.keep_alive &= admitted
        self._cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_skipped():
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_skipped():
            return
        super().on_message_complete()
        if not self.cycle.response_complete:  # after an early refusal, the timer closes the line
            _cancel(self._receive_timer)
            self._receive_timer = None

    def _is_skipped(self) -> bool:
        return self.transport.is_closing() or self.parser.should_upgrade()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default, and the parser then drops the body.

        So the request is parsed again without the offer.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.refuse(405, "this server is not a proxy")
            return
        lines = [b"%b %b HTTP/1.1" % (method, self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.loop.call_soon(self._parse_again, b"\r\n".join([*lines, b"", rest]))
        self.flow.pause_reading()

    def _parse_again(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self.data_received(data)

    def _refuse_long_head(self, size: int) -> bool:
        if size > bounds.HEAD_BYTES:
            self.refuse(431, f"the URL and headers are limited to {bounds.HEAD_BYTES} bytes")
        return size > bounds.HEAD_BYTES

    def _unanswered(self) -> list[RequestResponseCycle]:
        return [cycle for cycle in self._cycles if not cycle.response_complete]

    def _start_receive_timer(self) -> None:
        _cancel(self._receive_timer)
        self._receive_timer = self.loop.call_later(self._api.receive_timeout, self._receive_expired)

    def _receive_expired(self) -> None:
        if any(not cycle.more_body for cycle in self._unanswered()):
            self._start_receive_timer()  # the client is waiting for us
        else:
            seconds = self._api.receive_timeout
            self.refuse(408, f"a request must arrive within {seconds:g} s (--receive-timeout)")

    # Sending

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(None, 0)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._send_timer)

    def _check_progress(self, unsent_before: int | None, idle_checks: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        idle_checks = idle_checks + 1 if unsent == unsent_before else 0
        if idle_checks == _PROGRESS_CHECKS:
            self.transport.abort()
        else:
            period = self._api.send_timeout / _PROGRESS_CHECKS
            self._send_timer = self.loop.call_later(
                period, self._check_progress, unsent, idle_checks
            )


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
