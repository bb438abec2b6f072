"""The routes that make, count, retrieve and delete responses."""

from dataclasses import replace
from functools import partial

from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.context import Context, refuse_if
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.exchange import generating
from shardline_router.api.openai import routes as openai
from shardline_router.api.openai.responses.history import NOT_STORED, gather_items
from shardline_router.api.openai.responses.reply import ResponseReply
from shardline_router.api.openai.responses.schema import ResponseBody
from shardline_router.api.openai.responses.store import ResponseStore, StoredResponse
from shardline_router.api.openai.responses.tools import offered_tools
from shardline_router.api.openai.responses.translate import to_conversation
from shardline_router.api.turn_body import count_tokens
from shardline_router.config import ApiConfig
from shardline_router.http.body import given, validate
from shardline_router.http.wire import HttpError, dump, json_response

DIALECT = replace(openai.DIALECT, end_of_stream=b"")

_ONE = "/v1/responses/{id}"
_PAGE_SIZES = {str(size): size for size in range(1, 101)}


async def create(store: ResponseStore, call: Call) -> ASGIApp:
    translate = partial(ResponseReply, store, call.trace.identity.key)
    return await generating(DIALECT, ResponseBody, translate)(call)


async def input_tokens(store: ResponseStore, call: Call) -> Response:
    def work(context: Context) -> int:
        body = validate(ResponseBody, call.data)
        items = gather_items(body, store, call.trace.identity.key, context.api.payload_limit)
        return count_tokens(context, to_conversation(body, items, offered_tools(body.tools, items)))

    count = await call.translate(work, heavy=True)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def compact(call: Call) -> Response:
    """Without it, this path would be taken for a response's."""
    raise HttpError(404, "not_found", "compaction is not supported: ask the model for a summary")


async def retrieve(store: ResponseStore, call: Call) -> Response:
    streams = call.http.query_params.get("stream", "false").lower() != "false"
    refuse_if(streams, "stream", "is not supported here: a response's events are not stored")
    return json_response(_find(store, call).response)


async def delete(store: ResponseStore, call: Call) -> Response:
    id = call.http.path_params["id"]
    if not store.delete(call.trace.identity.key, id):
        raise _not_found(id)
    return json_response({"id": id, "object": "response.deleted", "deleted": True})


async def input_items(store: ResponseStore, call: Call) -> Response:
    items, query = _find(store, call).inputs, call.http.query_params
    order, limit, after = query.get("order", "desc"), query.get("limit", "20"), query.get("after")
    refuse_if(order not in ("asc", "desc"), "order", f"must be asc or desc. {given(order)}")
    refuse_if(limit not in _PAGE_SIZES, "limit", f"must be from 1 to 100. {given(limit)}")
    refuse_if(after and after not in items, "after", f"must be an item's id. {given(after)}")
    ids = list(items) if order == "asc" else list(items)[::-1]
    rest = ids[ids.index(after) + 1 :] if after else ids
    page = rest[: _PAGE_SIZES[limit]]
    first, last = (page[0], page[-1]) if page else ("", "")
    head = {"object": "list", "first_id": first, "last_id": last, "has_more": page != rest}
    return json_response(
        b'%b,"data":[%b]}' % (dump(head)[:-1], b",".join(items[id] for id in page))
    )


def _find(store: ResponseStore, call: Call) -> StoredResponse:
    id = call.http.path_params["id"]
    if not (stored := store.get(call.trace.identity.key, id)):
        raise _not_found(id)
    return stored


def _not_found(id: str) -> HttpError:
    return HttpError(404, "not_found", f"the response was not found: {NOT_STORED}. {given(id)}")


def operations_for(api: ApiConfig) -> tuple[Operation, ...]:
    store = ResponseStore(api.response_store_bytes, api.response_store_ttl)
    return (
        Operation(
            "POST",
            "/v1/responses",
            "Answer a conversation, as OpenAI's Responses API does",
            DIALECT,
            partial(create, store),
            (ResponseBody,),
        ),
        Operation(
            "POST",
            "/v1/responses/input_tokens",
            "The length of such a request's prompt",
            DIALECT,
            partial(input_tokens, store),
            (ResponseBody,),
        ),
        Operation("POST", "/v1/responses/compact", "Not supported: refused", DIALECT, compact),
        Operation("GET", _ONE, "A stored response", DIALECT, partial(retrieve, store)),
        Operation("DELETE", _ONE, "Forget a stored response", DIALECT, partial(delete, store)),
        Operation("GET", f"{_ONE}/input_items", "Its input", DIALECT, partial(input_items, store)),
    )
