"""The items that a request stands for: those of the response before it, and then its own."""

import secrets
from collections.abc import Iterator

from shardline_router.api.context import check_limit
from shardline_router.api.openai.responses.schema import (
    MAX_ITEMS,
    Content,
    Item,
    ItemPart,
    ResponseBody,
)
from shardline_router.api.openai.responses.store import ResponseStore
from shardline_router.chat.conversation import Json
from shardline_router.errors import InvalidRequest, PreviousResponseNotFound
from shardline_router.http.body import given
from shardline_router.http.wire import dump
from shardline_router.scheduling.accounts import Key

NOT_STORED = (
    "it was deleted, it expired (--response-store-ttl), it made room for others "
    "(--response-store-bytes), or this server never stored it for this key"
)


def gather_items(
    body: ResponseBody, store: ResponseStore, key: Key, payload_limit: int
) -> list[Item]:
    """What is stored counts against the limits, as if it had been sent again."""
    items: list[Item] = []
    size = 0
    for item in _sent_or_stored(body, store, key):
        if isinstance(item, bytes):
            size += len(item)
            check_limit("input", size, payload_limit, "bytes of stored items, --payload-limit")
            item = Item.model_validate_json(item)
        items.append(item)
    check_limit("input", len(items), MAX_ITEMS, "items, with those of previous responses")
    return items


def _sent_or_stored(body: ResponseBody, store: ResponseStore, key: Key) -> Iterator[Item | bytes]:
    if id := body.previous_response_id:
        if not (previous := store.get(key, id)):
            message = f"`previous_response_id` was not found: {NOT_STORED}. {given(id)}"
            raise PreviousResponseNotFound(message, "previous_response_id")
        yield from previous.inputs.values()
        yield from previous.outputs.values()
    if isinstance(body.input, str):
        yield Item.model_validate({"role": "user", "content": body.input})
        return
    for place, item in enumerate(body.input):
        if item.type == "reasoning":  # some clients keep only its id
            yield store.output_item(key, item.id) or item
        elif item.type != "item_reference":
            yield item
        elif stored := store.output_item(key, item.id):
            yield stored
        else:
            param = f"input[{place}].id"
            raise InvalidRequest(f"`{param}` was not found: {NOT_STORED}. {given(item.id)}", param)


def for_store(items: list[Item]) -> dict[str, bytes]:
    """As /input_items lists them. Its pages are found by id, so no two may share one."""
    stored: dict[str, bytes] = {}
    for item in items:
        id = item.id if item.id and item.id not in stored else f"item_{secrets.token_hex(12)}"
        stored[id] = dump(_listed(item) | {"id": id})
    return stored


def _listed(item: Item) -> Json:
    listed = item.model_dump(exclude_unset=True) | {"type": item.type, "status": item.status}
    if item.type == "message":
        kind = "output_text" if item.role == "assistant" else "input_text"
        listed["content"] = _parts(item.content, kind)
    elif item.type == "reasoning":
        listed["content"] = _parts(item.content or [], "reasoning_text")
        listed["summary"] = _parts(item.summary or [], "summary_text")
    elif item.type in ("tool_search_call", "tool_search_output"):
        listed["execution"] = "client"
    return listed


def _parts(content: Content, kind: str) -> list[Json]:
    parts = (
        [ItemPart.model_validate({"type": "text", "text": content})]
        if isinstance(content, str)
        else content
    )
    extra: Json = {"annotations": []} if kind == "output_text" else {}
    return [
        {"type": part.type, "image_url": part.image_url, "detail": "auto"}
        if part.type == "input_image"
        else {"type": kind, "text": part.text + part.refusal, **extra}
        for part in parts
    ]
