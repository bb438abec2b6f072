"""TGI's routes that take OpenAI's bodies. They are here to keep the two dialects apart."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.context import Context
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.openai import routes as openai
from shardline_router.api.openai import tokens
from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.tgi import routes as tgi
from shardline_router.api.tgi.schema import GenerateBody, RootBody
from shardline_router.api.tgi.tokens import token_list
from shardline_router.errors import InvalidRequest, RequestError
from shardline_router.http.body import validate
from shardline_router.http.wire import dump, json_response

Handler = Callable[[Call], Awaitable[ASGIApp]]


def _by_key(inputs: Handler, messages: Handler, prompt: Handler) -> Handler:
    """A body's keys say whose it is, and so whose errors it gets."""

    async def handle(call: Call) -> ASGIApp:
        for key, dialect, handler in (
            ("inputs", tgi.DIALECT, inputs),
            ("messages", openai.DIALECT, messages),
            ("prompt", openai.DIALECT, prompt),
        ):
            if call.data.get(key) is not None:
                try:
                    return await handler(call)
                except RequestError as error:
                    return dialect.refusal(error)
        raise InvalidRequest("the body needs `inputs`, `messages` or `prompt`", "inputs")

    return handle


async def chat_tokenize(call: Call) -> Response:
    def work(context: Context) -> bytes:
        chat = validate(ChatBody, call.data).to_conversation()
        text = context.chat_prompt(chat)
        listed = token_list(context.codec, text, add_special_tokens=False)
        return b'{"tokenize_response":%b,"templated_text":%b}' % (listed, dump(text))

    return json_response(await call.translate(work))


OPERATIONS = (
    Operation(
        "POST",
        "/invocations",
        "SageMaker's route: as /, chat or completions, by the keys of the body",
        tgi.DIALECT,
        _by_key(tgi.root, openai.chat, openai.completions),
        (RootBody, ChatBody, CompletionBody),
    ),
    Operation(
        "POST",
        "/tokenize",
        "The tokens of `inputs` as TGI lists them, or of `prompt` or `messages` as vLLM does",
        tgi.DIALECT,
        _by_key(tgi.tokenize, tokens.tokenize_chat, tokens.tokenize_text),
        (GenerateBody, tokens.TokenizeTextBody, tokens.TokenizeChatBody),
    ),
    Operation(
        "POST",
        "/detokenize",
        "The text of token ids",
        openai.DIALECT,
        tokens.detokenize,
        (tokens.DetokenizeBody,),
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
