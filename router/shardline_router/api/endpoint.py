"""One route: who may call it, how its body is read, and how it fails."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api.context import Context
from shardline_router.api.registry import ModelRegistry
from shardline_router.errors import RequestError, Unavailable, log_defect
from shardline_router.http.admin_key import AdminKey
from shardline_router.http.body import Fields, parse_object
from shardline_router.http.connection import OVER_LIMIT
from shardline_router.http.wire import Dialect, HttpError
from shardline_router.telemetry.request_trace import Identity, RequestTrace
from shardline_router.workers import caller

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Call:
    """One HTTP request, with its body read."""

    registry: ModelRegistry
    http: HttpRequest
    data: dict[str, Any]  # empty unless it is a POST to an operation that takes JSON
    raw: bytes
    trace: RequestTrace

    @property
    def context(self) -> Context:
        """Of the generating model or adapter that the body names, or else of the first model."""
        options = self.data.get("parameters")
        adapter = options.get("adapter_id") if isinstance(options, dict) else None
        return self.registry.context(self.data.get("model"), adapter or self.data.get("adapter_id"))

    @property
    def size(self) -> int:
        return len(self.raw)

    def off_loop(self, work: Callable[[], T], heavy: bool = False) -> Awaitable[T]:
        return self.registry.workers.off_loop(work, heavy, self.size)

    def translate(
        self, work: Callable[[Context], T], heavy: bool = False, context: Context | None = None
    ) -> Awaitable[T]:
        """As `off_loop`, for work that makes a prompt, which may have images."""
        return (context or self.context).translate(work, lambda job: self.off_loop(job, heavy))


@dataclass(frozen=True)
class Operation:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    dialect: Dialect
    handle: Callable[[Call], Awaitable[ASGIApp]]
    bodies: tuple[type[Fields], ...] = ()  # for the OpenAPI document
    is_probe: bool = False  # needs no key, and is answered beyond --max-connections
    takes_json: bool = True
    needs_admin_key: bool = False  # and so is absent from a server that has none


class Endpoint:
    """The ASGI application of the operations that share a path."""

    def __init__(self, registry: ModelRegistry, operations: list[Operation]) -> None:
        self._registry = registry
        self._admin_key = AdminKey(registry.api.admin_key)
        self._operations = {str(operation.method): operation for operation in operations}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        operation = self._operations.get("GET" if http.method == "HEAD" else http.method)
        nearest = operation or next(iter(self._operations.values()))
        trace = RequestTrace.of(f"{nearest.method} {nearest.path}", scope["headers"])
        trace.id_headers += nearest.dialect.id_headers
        try:
            response = await self._handle(operation, http, trace)
        except ClientDisconnect:
            return
        except Exception as error:
            response = nearest.dialect.refusal(as_request_error(error))
        if trace.report and isinstance(response, Response):
            response.headers.update(trace.headers())
        await response(scope, receive, send)

    async def _handle(
        self, operation: Operation | None, http: HttpRequest, trace: RequestTrace
    ) -> ASGIApp:
        if operation is None:
            allowed = ", ".join(self._operations)
            raise HttpError(405, "method", f"this route takes {allowed}", {"allow": allowed})
        if not operation.is_probe:
            trace.identity = self._admit(http, operation)
        caller.set(key := trace.identity.key)
        raw = await self._read(http) if operation.method == "POST" else b"{}"
        data = {}
        if operation.takes_json:
            data = await self._registry.workers.in_proportion(len(raw), lambda: parse_object(raw))
        return await operation.handle(Call(self._registry.seen_by(key), http, data, raw, trace))

    def _admit(self, http: HttpRequest, operation: Operation) -> Identity:
        if http.scope.get(OVER_LIMIT):
            limit = self._registry.api.max_connections
            raise Unavailable(f"the server has {limit} open connections (--max-connections)")
        offered = http.headers.get("authorization", ""), http.headers.get("x-api-key", "")
        if self._admin_key.is_in(*offered):
            return Identity()
        if operation.needs_admin_key:
            raise self._admin_key.refusal()
        return self._registry.keys.identify(*offered)

    async def _read(self, http: HttpRequest) -> bytes:
        self._check_size(int(http.headers.get("content-length", 0)))
        raw = bytearray()
        async for chunk in http.stream():
            raw += chunk
            self._check_size(len(raw))
        return bytes(raw)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._registry.api.payload_limit):
            message = f"the body is limited to {limit} bytes (--payload-limit). Given: {size}"
            raise HttpError(413, "payload_too_large", message)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        # Its frames hold it in turn, so each refusal would be left to the garbage collector.
        return error.with_traceback(None)
    log_defect(error)
    return HttpError(500, "internal", "the server failed on this request; its log says where")
