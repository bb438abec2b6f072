"""vLLM's /tokenize and /detokenize."""

from pydantic import Field
from starlette.responses import Response

from shardline_router.api.context import Context
from shardline_router.api.endpoint import Call
from shardline_router.api.openai.schema import ChatBody
from shardline_router.http.body import Fields, Integer, Items, validate
from shardline_router.http.wire import dump, json_response


class _Tokenize(Fields):
    model: str | None = Field(None, description="With one generator, any name reaches it.")
    add_special_tokens: bool | None = Field(None, description="Default: true, unless for a chat.")
    return_token_strs: bool = Field(False, description="Add the vocabulary's name of each token.")


class TokenizeTextBody(_Tokenize):
    prompt: str = Field(description="The text.")


class TokenizeChatBody(_Tokenize, ChatBody):
    pass


class DetokenizeBody(Fields):
    model: str | None = Field(None, description="With one generator, any name reaches it.")
    tokens: Items[Integer] = Field(description="Token ids. Special ones are written out.")


def _tokens(context: Context, body: _Tokenize, text: str, is_chat: bool) -> bytes:
    adds = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    ids = context.codec.encode(text, adds).ids
    return dump(
        {
            "count": len(ids),
            "max_model_len": context.engine.limits.max_total_tokens,
            "tokens": ids,
            "token_strs": context.codec.token_names(ids) if body.return_token_strs else None,
        }
    )


async def tokenize_text(call: Call) -> Response:
    def work() -> bytes:
        body = validate(TokenizeTextBody, call.data)
        return _tokens(call.context, body, body.prompt, is_chat=False)

    return json_response(await call.off_loop(work))


async def tokenize_chat(call: Call) -> Response:
    def work(context: Context) -> bytes:
        body = validate(TokenizeChatBody, call.data)
        return _tokens(context, body, context.chat_prompt(body.to_conversation()), is_chat=True)

    return json_response(await call.translate(work))


async def detokenize(call: Call) -> Response:
    def work() -> bytes:
        ids = validate(DetokenizeBody, call.data).tokens
        call.context.check_token_ids(ids, "tokens")
        return dump({"prompt": call.context.codec.decode(ids)})

    return json_response(await call.off_loop(work))
