"""TGI's routes that take OpenAI's bodies. They are here to keep the two dialects apart."""

from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.openai import routes as openai
from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.tgi import routes as tgi
from shardline_router.api.tgi.schema import RootBody
from shardline_router.api.tgi.tokens import token_list
from shardline_router.errors import InvalidRequest, RequestError
from shardline_router.http.body import validate
from shardline_router.http.wire import dump, json_response

_BY_KEY = (
    ("inputs", tgi.DIALECT, tgi.root),
    ("messages", openai.DIALECT, openai.chat),
    ("prompt", openai.DIALECT, openai.completions),
)


async def invocations(call: Call) -> ASGIApp:
    for key, dialect, handle in _BY_KEY:
        if call.data.get(key) is not None:
            try:
                return await handle(call)
            except RequestError as error:
                return dialect.refusal(error)
    raise InvalidRequest("the body needs `inputs`, `messages` or `prompt`")


async def chat_tokenize(call: Call) -> Response:
    def work() -> bytes:
        chat = validate(ChatBody, call.data).to_conversation()
        text = call.context.codec.chat.prompt(chat)
        tokens = token_list(call.context.codec, text, add_special_tokens=False)
        return b'{"tokenize_response":%b,"templated_text":%b}' % (tokens, dump(text))

    return json_response(await call.context.off_loop(work, call.is_heavy))


OPERATIONS = (
    Operation(
        "POST",
        "/invocations",
        "SageMaker's route: as /, chat or completions, by the keys of the body",
        tgi.DIALECT,
        invocations,
        (RootBody, ChatBody, CompletionBody),
    ),
    Operation(
        "POST",
        "/chat_tokenize",
        "The prompt that a chat request becomes, and its tokens",
        tgi.DIALECT,
        chat_tokenize,
        (ChatBody,),
    ),
)
