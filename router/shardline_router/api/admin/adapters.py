"""vLLM's routes that add and remove adapters while the server runs."""

import logging

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from shardline_checkpoint.adapters.sources import LONGEST_NAME, check_name
from shardline_checkpoint.errors import SetupError
from shardline_router.api.adapters import AdapterTable
from shardline_router.api.context import Context, refuse_if
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.openai.routes import DIALECT
from shardline_router.api.registry import ModelRegistry
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields, given, validate
from shardline_router.http.wire import HttpError

log = logging.getLogger(__name__)


class UnloadBody(Fields):
    lora_name: str = Field(max_length=LONGEST_NAME, description="What requests give as `model`.")


class LoadBody(UnloadBody):
    lora_path: str = Field(
        min_length=1,
        max_length=1024,
        description="A folder on the router's host, or a Hub id with an optional `@revision`.",
    )
    load_inplace: bool = Field(False, description="Replace an adapter that has this name.")
    model: str | None = Field(None, description="Its base; by default the first with adapters.")


async def load(call: Call) -> Response:
    body, registry = validate(LoadBody, call.data), call.registry
    name = body.lora_name
    refuse_if(not body.lora_path.isprintable(), "lora_path", "must have printable characters")
    refuse_if(registry.names_a_model(name), "lora_name", "is the name of a model")
    async with registry.changing_adapters:
        base = registry.base_of(name)
        table = _table(registry, body.model, base)
        refuse_if(base and base.adapters is not table, "lora_name", "is another model's adapter")
        rule = "has already been loaded: set `load_inplace` to replace it"
        refuse_if(base and not body.load_inplace, "lora_name", rule)
        try:
            check_name(name)
            await table.load(name, body.lora_path)
        except SetupError as error:
            raise InvalidRequest(f"the adapter did not load: {error}") from None
    log.info("Loaded the adapter %r from %r", name, body.lora_path)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


def _table(registry: ModelRegistry, model: str | None, base: Context | None) -> AdapterTable:
    contexts = [registry.context(model)] if model else [base, *registry.contexts.values()]
    for context in contexts:
        if context and context.adapters:
            return context.adapters
    raise InvalidRequest("the model takes no adapters: start it with --enable-lora")


async def unload(call: Call) -> Response:
    name = validate(UnloadBody, call.data).lora_name
    async with call.registry.changing_adapters:
        base = call.registry.base_of(name)
        if not (base and base.adapters):
            raise HttpError(404, "model_not_found", f"there is no such adapter. {given(name)}")
        base.adapters.unload(name)
    log.info("Unloaded the adapter %r", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


OPERATIONS = tuple(
    Operation("POST", path, summary, DIALECT, handle, (body,), needs_admin_key=True)
    for path, summary, handle, body in (
        ("/v1/load_lora_adapter", "Add or replace a LoRA adapter", load, LoadBody),
        ("/v1/unload_lora_adapter", "Remove a LoRA adapter", unload, UnloadBody),
    )
)
