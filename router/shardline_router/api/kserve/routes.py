"""KServe's HTTP routes. A model's name may be followed by /versions/1."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field
from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.disconnect import CancelOnDisconnect
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.kserve import facts
from shardline_router.api.kserve.infer import InferBody, envelope, read_infer, write_infer
from shardline_router.api.kserve.tensors import listed, read_parameters, size_of, status_of
from shardline_router.http.body import Fields, parse_object, validate
from shardline_router.http.sse import EventStream
from shardline_router.http.wire import Dialect, dump, event, json_response
from shardline_router.inference.model import Model
from shardline_router.inference.tensors import Tensors
from shardline_router.workers import LARGE_BYTES

DIALECT = Dialect(lambda error: (status_of(error), {"error": error.message}))


class TextBody(Fields):
    """Any other key is an input if the model has one of that name, and else a parameter."""

    model_config = ConfigDict(extra="allow")

    id: str = Field("", description="Returned as it is.")
    text_input: str | None = Field(None, description="The prompt, for a generator.")
    parameters: dict[str, Any] = Field({}, description="For a generator, as in /v1/completions.")


def _model(call: Call) -> Model:
    name, _, version = call.http.path_params["model"].partition("/versions/")
    return facts.find(call.registry, name, version)


def _readiness(reason: str | None, **fields: str) -> Response:
    if reason:
        return json_response({**fields, "ready": False, "error": f"not ready: {reason}"}, 400)
    return json_response({**fields, "ready": True})


def _model_readiness(call: Call) -> Response:
    model = _model(call)
    return _readiness(model.unready_reason, name=model.name)


async def infer(call: Call) -> ASGIApp:
    model, registry, headers = _model(call), call.registry, call.http.headers
    size = LARGE_BYTES + 1 if "content-encoding" in headers else call.size
    asked = await registry.workers.in_proportion(
        size, lambda: read_infer(model, call.raw, headers, registry.api.payload_limit)
    )
    inference = read_parameters(asked.parameters, call.trace)

    async def answer(_: object) -> Response:
        outputs = await model.infer(asked.inputs, inference)
        write = partial(write_infer, model, asked, outputs)
        return await registry.workers.in_proportion(size_of(outputs), write)

    return CancelOnDisconnect(DIALECT, call, answer)


async def generate(call: Call, *, streams: bool) -> ASGIApp:
    model, body = _model(call), validate(TextBody, call.data)
    rest = {key: value for key, value in call.data.items() if value is not None}
    inputs = {
        name: [rest.pop(name)]  # one row
        for name, spec in model.signature.inputs.items()
        if name in rest and not spec.optional
    }
    options = {key: rest[key] for key in rest.keys() - {"id", "parameters"}} | body.parameters
    options.pop("stream", None)  # the route decides
    inference = read_parameters(options | {"stream": True} if streams else options, call.trace)

    def reply(outputs: Tensors) -> dict[str, Any]:
        flat = {name: listed(tensor, name) for name, tensor in outputs.items()}
        return envelope(model, body.id) | {k: v[0] if len(v) == 1 else v for k, v in flat.items()}

    async def answer(stream: EventStream) -> Response | bytes:
        async def send(outputs: Tensors) -> None:
            if not stream.is_open:  # not sooner, so that a refusal is a status and not an event
                await stream.open({"content-type": "text/event-stream; charset=utf-8"})
            await stream.write(event(reply(outputs)))

        inference.on_part = send if streams else None
        outputs = await model.infer(inputs, inference)
        if streams:
            await send(outputs)
            return b""
        in_proportion = call.registry.workers.in_proportion
        return json_response(await in_proportion(size_of(outputs), lambda: dump(reply(outputs))))

    return CancelOnDisconnect(DIALECT, call, answer)


async def index(call: Call) -> Response:
    data = await call.registry.workers.in_proportion(
        call.size, lambda: parse_object(call.raw or b"{}")
    )
    return json_response(facts.index(call.registry, data.get("ready") is True))


def _get(path: str, summary: str, read: Callable[[Call], object], probe: bool = False) -> Operation:
    async def handle(call: Call) -> Response:
        value = read(call)
        return value if isinstance(value, Response) else json_response(value)

    return Operation("GET", path, summary, DIALECT, handle, is_probe=probe)


def _statistics(*models: Model) -> object:
    return {"model_stats": [facts.statistics(model) for model in models]}


_M = "/v2/models/{model:path}"
_post = partial(Operation, "POST", dialect=DIALECT)

# In order: a model's name may hold slashes, so its bare path comes last.
OPERATIONS = (
    _post(f"{_M}/infer", "Run a model", handle=infer, bodies=(InferBody,), takes_json=False),
    _post(
        f"{_M}/generate",
        "Run a model on one row",
        handle=partial(generate, streams=False),
        bodies=(TextBody,),
    ),
    _post(
        f"{_M}/generate_stream",
        "The same, as server-sent events",
        handle=partial(generate, streams=True),
        bodies=(TextBody,),
    ),
    _post("/v2/repository/index", "The models and their states", handle=index, takes_json=False),
    _get("/v2", "The server's name and extensions", lambda call: facts.SERVER),
    _get("/v2/health/live", "200 while the router runs", lambda call: {"live": True}, probe=True),
    _get(
        "/v2/health/ready",
        "200 when every model is ready, else 400",
        lambda call: _readiness(call.registry.unready_reason),
        probe=True,
    ),
    _get(
        "/v2/models/stats",
        "Every model's statistics",
        lambda call: _statistics(*call.registry.models.values()),
    ),
    _get(f"{_M}/ready", "200 or 400", _model_readiness),
    _get(f"{_M}/config", "A model's configuration", lambda call: facts.config(_model(call))),
    _get(f"{_M}/stats", "A model's statistics", lambda call: _statistics(_model(call))),
    _get(_M, "A model's tensors", lambda call: facts.metadata(_model(call))),
)
