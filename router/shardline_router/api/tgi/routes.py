"""TGI's routes and the shape of its errors."""

from functools import partial

from starlette.responses import Response

from shardline_router.api.context import Context
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.exchange import generating
from shardline_router.api.tgi.reply import GenerateReply
from shardline_router.api.tgi.schema import GenerateBody, RootBody
from shardline_router.api.tgi.tokens import token_list
from shardline_router.api.tgi.translate import prompt_of
from shardline_router.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    TemplateError,
    Unavailable,
)
from shardline_router.http.body import validate
from shardline_router.http.wire import Dialect, HttpError, json_response


def _describe(error: RequestError) -> tuple[int, object]:
    status, kind, prefix = 424, error.kind, "Request failed during generation: "
    match error:
        case HttpError():
            status, prefix = error.status, ""
        case TemplateError():
            status, kind, prefix = 422, "template_error", "Template error: "
        case InvalidRequest():
            status, prefix = 422, "Input validation error: "
        case Overloaded():
            status, prefix = 429, ""
        case Unavailable():
            status, prefix = 503, ""
    return status, {"error": prefix + error.message, "error_type": kind}


DIALECT = Dialect(_describe)


def _root_reply(body: RootBody, context: Context) -> GenerateReply:
    """POST / answers as a transformers pipeline would: in a list, and with the prompt."""
    model = context.model
    full_text = model.pipeline_tag in (None, "text-generation") and model.start_id is None
    return GenerateReply(
        body, context, streamed=body.stream, full_text_by_default=full_text, in_list=True
    )


async def tokenize(call: Call) -> Response:
    def work(context: Context) -> bytes:
        text = prompt_of(validate(GenerateBody, call.data).inputs, context)
        return token_list(context.codec, text, add_special_tokens=True)

    return json_response(await call.translate(work))


root = generating(DIALECT, RootBody, _root_reply)
generate = generating(DIALECT, GenerateBody, partial(GenerateReply, streamed=False))
generate_stream = generating(DIALECT, GenerateBody, partial(GenerateReply, streamed=True))

OPERATIONS = (
    Operation("POST", "/", "Generate text, streamed or not", DIALECT, root, (RootBody,)),
    Operation("POST", "/generate", "Generate text", DIALECT, generate, (GenerateBody,)),
    Operation(
        "POST", "/generate_stream", "Stream tokens", DIALECT, generate_stream, (GenerateBody,)
    ),
)
