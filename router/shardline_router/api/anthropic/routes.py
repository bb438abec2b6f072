"""Anthropic's routes and the shape of its errors."""

from starlette.responses import Response

from shardline_router.api.anthropic.reply import MessageReply
from shardline_router.api.anthropic.schema import CountTokensBody, MessagesBody
from shardline_router.api.anthropic.translate import to_conversation
from shardline_router.api.context import Context
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.exchange import generating
from shardline_router.api.turn_body import count_tokens
from shardline_router.errors import (
    ContextTooLong,
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
)
from shardline_router.http.body import validate
from shardline_router.http.wire import Dialect, HttpError, json_response

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    500: "api_error",
    529: "overloaded_error",
}


def _describe(error: RequestError) -> tuple[int, object]:
    # The client retries a 5xx, and a failed generation would fail again: hence 424, as in TGI.
    status, message = 424, error.message
    match error:
        case HttpError():
            status = error.status
        case ContextTooLong():  # clients know this error by its first words
            status, message = 400, f"prompt is too long: {message}"
        case InvalidRequest():
            status = 400
        case Overloaded():
            status = 429
        case Unavailable():
            status = 529
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


DIALECT = Dialect(_describe, id_headers=("request-id",))


async def count(call: Call) -> Response:
    def work(context: Context) -> int:
        return count_tokens(context, to_conversation(validate(CountTokensBody, call.data)))

    return json_response({"input_tokens": await call.translate(work)})


OPERATIONS = (
    Operation(
        "POST",
        "/v1/messages",
        "Answer a conversation, as Anthropic's Messages API does",
        DIALECT,
        generating(DIALECT, MessagesBody, MessageReply),
        (MessagesBody,),
    ),
    Operation(
        "POST",
        "/v1/messages/count_tokens",
        "The length of such a request's prompt",
        DIALECT,
        count,
        (CountTokensBody,),
    ),
)
