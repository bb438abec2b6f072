"""What all dialects put on the wire: JSON, server-sent events and refusals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydantic_core import to_json
from starlette.responses import Response

from shardline_router.errors import Overloaded, RequestError, Unavailable


def dump(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def dump_line(value: object) -> bytes:
    """JSON in ASCII. Line readers take a stream for Latin-1, or break it at U+2028 and U+0085."""
    data = to_json(value, inf_nan_mode="null")  # faster than escaping, which few tokens need
    return data if data.isascii() else to_json(value, inf_nan_mode="null", ensure_ascii=True)


def event(value: object) -> bytes:
    return b"data: %b\n\n" % dump_line(value)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """`value` may be bytes that are JSON already."""
    content = value if isinstance(value, bytes) else dump(value)
    return Response(content, status, headers, "application/json")


class HttpError(RequestError):
    """A refusal that comes before the body is understood, with one status in every dialect."""

    def __init__(
        self, status: int, kind: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.headers = headers or {}


@dataclass(frozen=True)
class Dialect:
    """How a family of routes reports errors and ends a stream."""

    describe: Callable[[RequestError], tuple[int, object]]  # the status and the body
    end_of_stream: bytes = b""
    id_headers: tuple[str, ...] = ()  # where its clients look for a request's id

    def refusal(self, error: RequestError) -> Response:
        status, body = self.describe(error)
        headers = dict(error.headers) if isinstance(error, HttpError) else {}
        if isinstance(error, Overloaded | Unavailable):
            headers["retry-after"] = str(error.retry_after)
        return json_response(body, status, headers)

    def error_event(self, error: RequestError) -> bytes:
        return event(self.describe(error)[1]) + self.end_of_stream
