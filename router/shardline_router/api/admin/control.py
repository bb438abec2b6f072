"""The routes with which a trainer pauses a model or changes its weights: vLLM's, and SGLang's."""

import asyncio
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from shardline_checkpoint.errors import SetupError
from shardline_router.api.context import Context, refuse_if
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.openai.routes import DIALECT
from shardline_router.engine.control import Control, PauseMode
from shardline_router.engine.lifecycle import DRAINING, LOADING
from shardline_router.errors import InvalidRequest, Unavailable
from shardline_router.http.body import Fields, given, validate
from shardline_router.http.wire import json_response

_MODES: dict[str, PauseMode] = {"wait": "wait", "keep": "keep", "abort": "abort"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class UpdateBody(Fields):
    model_path: str = Field(
        min_length=1, max_length=500, description="A folder on the server's host, or a Hub id."
    )
    revision: str | None = Field(
        None, max_length=100, description="A branch, tag or commit on the Hub."
    )
    model: str | None = Field(None, description="Which generator; by default the first.")
    weight_version: str | None = Field(
        None,
        pattern=r"^[!-~]{1,64}$",
        description="A name, which replies give in `x-weight-version`.",
    )
    load_beside: bool | None = Field(
        None, description="Whether to load beside the old weights. By default, if memory allows."
    )
    load_format: Literal["auto"] = Field("auto", description="The checkpoint says its format.")
    abort_all_requests: Literal[False] = Field(False, description="Open requests always finish.")


def _started(context: Context) -> Context:
    if (reason := context.engine.unready_reason) in (LOADING, DRAINING):
        raise Unavailable.because(str(reason))
    return context


def _controls(call: Call) -> list[Control]:
    """Of the generator that `?model=` names, or else of them all."""
    registry, name = call.registry, call.http.query_params.get("model")
    contexts = [registry.context(name)] if name else registry.contexts.values()
    return [_started(context).engine.control for context in contexts]


async def pause(call: Call) -> Response:
    query = call.http.query_params
    mode, clears = query.get("mode", "wait"), query.get("clear_cache", "true").lower()
    if mode not in _MODES:
        raise InvalidRequest(f"`mode` must be wait, keep or abort. {given(mode)}", "mode")
    refuse_if(clears not in _TRUTH, "clear_cache", "must be true or false")
    controls = _controls(call)
    await asyncio.gather(*(control.pause(_MODES[mode]) for control in controls))
    for control in controls if _TRUTH[clears] else ():
        control.forget_prefixes()
    return json_response({"status": "paused"})


async def resume(call: Call) -> Response:
    for control in _controls(call):
        control.resume()
    return json_response({"status": "resumed"})


async def is_paused(call: Call) -> Response:
    return json_response({"is_paused": any(control.is_paused for control in _controls(call))})


async def reset_prefix_cache(call: Call) -> Response:
    for control in _controls(call):
        control.forget_prefixes()
    return json_response({"success": True})


async def update_weights(call: Call) -> Response:
    body = validate(UpdateBody, call.data)
    refuse_if(not body.model_path.isprintable(), "model_path", "must have printable characters")
    control = _started(call.context).engine.control

    async def update() -> Response:
        async with call.registry.changing_weights:
            before = control.weights
            try:
                await control.update(
                    body.model_path, body.revision, body.weight_version, body.load_beside
                )
            except SetupError as error:
                state = "unchanged" if control.weights is before else "new on only some replicas"
                message = f"The weights are {state}: {error}"
                return json_response({"success": False, "message": message}, 400)
            fingerprint = {"weights_fingerprint": control.weights.fingerprint}
            return json_response(
                {"success": True, "message": "The weights are updated.", **fingerprint}
            )

    return await asyncio.shield(update())  # it goes on if its client leaves


async def server_info(call: Call) -> Response:
    """The parts of vLLM's config that trainers read. Every replica gets a loaded adapter."""
    context = _started(call.context)
    model, facts, limits = context.model, context.engine.facts, context.engine.limits
    lora = {"max_lora_rank": limits.max_lora_rank, "max_loras": limits.max_loras}
    config = {
        "model_config": {
            "model": model.id,
            "dtype": facts["model_dtype"],
            "max_model_len": limits.max_total_tokens,
            "logprobs_mode": model.logprobs_mode,
            "quantization": model.quantize,
        },
        "lora_config": lora if context.adapters else None,
        "parallel_config": {"tensor_parallel_size": facts["num_shard"], "data_parallel_size": 1},
        "weight_transfer_config": None,
    }
    return json_response({"vllm_config": config})


async def world_size(call: Call) -> Response:
    return json_response({"world_size": _started(call.context).engine.facts["num_shard"]})


OPERATIONS = (
    *(
        Operation("POST", path, summary, DIALECT, handle, takes_json=False, needs_admin_key=True)
        for path, summary, handle in (
            ("/pause", "Hold new requests. `?mode=` is wait, keep or abort, for the others", pause),
            ("/resume", "Go on after a pause", resume),
            ("/reset_prefix_cache", "Forget the cached prefixes", reset_prefix_cache),
        )
    ),
    *(
        Operation("GET", path, summary, DIALECT, handle, needs_admin_key=True)
        for path, summary, handle in (
            ("/is_paused", "Whether a model is paused", is_paused),
            ("/server_info", "The settings that trainers read, in vLLM's form", server_info),
            ("/get_world_size", "The shards of one replica", world_size),
        )
    ),
    Operation(
        "POST",
        "/update_weights_from_disk",
        "Serve other weights of the same shape",
        DIALECT,
        update_weights,
        (UpdateBody,),
        needs_admin_key=True,
    ),
)
