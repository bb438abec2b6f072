"""KServe over gRPC. Imported only under --grpc-port."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError, Message

from shardline_proto import kserve_pb2 as pb
from shardline_router.api.endpoint import as_request_error
from shardline_router.api.kserve import facts, tensors
from shardline_router.api.registry import ModelRegistry
from shardline_router.errors import CannotServe, InvalidRequest, Overloaded, Unavailable
from shardline_router.http.wire import HttpError
from shardline_router.inference.model import Model
from shardline_router.inference.tensors import Tensors
from shardline_router.telemetry.request_trace import Identity, RequestTrace
from shardline_router.workers import caller

log = logging.getLogger(__name__)

Rpc = grpc.aio.ServicerContext[Any, Any]

SERVICE = "inference.GRPCInferenceService"
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_PROBES = ("ServerLive", "ServerReady")  # they need no key
_MOST_IN_STREAM = 1024  # requests in progress; past that the stream is not read
Reading = Callable[[ModelRegistry, Any], facts.Json]


class GrpcServer:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._reading: set[asyncio.Timeout] = set()  # one for each open stream
        options = (
            ("grpc.max_receive_message_length", registry.api.payload_limit),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_allowed_incoming_connections", registry.api.max_connections),
            ("grpc.so_reuseport", 0),
        )
        handler = grpc.method_handlers_generic_handler(SERVICE, self._methods())
        self._server = grpc.aio.server(
            handlers=[handler],
            options=options,
            maximum_concurrent_rpcs=registry.api.max_connections,
        )

    async def start(self, address: str) -> None:
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise CannotServe(f"cannot listen on {address} (--grpc-port)") from None
        await self._server.start()
        log.info("gRPC is at %s:%d", address.rpartition(":")[0], port)

    async def stop(self, seconds: float) -> None:
        """Clients keep idle streams open, so each ends once its requests are answered."""
        for reading in self._reading:
            reading.reschedule(0)
        await self._server.stop(seconds)

    def _methods(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        def model(registry: ModelRegistry, named: pb.ModelName) -> Model:
            return facts.find(registry, named.name, named.version)

        def is_ready(registry: ModelRegistry, named: pb.ModelName) -> facts.Json:
            try:
                return {"yes": not model(registry, named).unready_reason}
            except HttpError:
                return {"yes": False}

        def statistics(registry: ModelRegistry, named: pb.ModelName) -> facts.Json:
            models = [model(registry, named)] if named.name else registry.models.values()
            return {"model_stats": [facts.statistics(each) for each in models]}

        readings: dict[str, tuple[type[Message], type[Message], Reading]] = {
            "ServerLive": (pb.Empty, pb.Verdict, lambda *_: {"yes": True}),
            "ServerReady": (
                *(pb.Empty, pb.Verdict),
                lambda registry, _: {"yes": not registry.unready_reason},
            ),
            "ModelReady": (pb.ModelName, pb.Verdict, is_ready),
            "ServerMetadata": (pb.Empty, pb.ServerMetadata, lambda *_: facts.SERVER),
            "ModelMetadata": (
                *(pb.ModelName, pb.ModelMetadata),
                lambda registry, named: facts.metadata(model(registry, named)),
            ),
            "ModelConfig": (
                *(pb.ModelName, pb.ConfigResponse),
                lambda registry, named: {"config": facts.config(model(registry, named))},
            ),
            "ModelStatistics": (pb.ModelName, pb.Statistics, statistics),
            "RepositoryIndex": (
                *(pb.IndexRequest, pb.Index),
                lambda registry, asked: {"models": facts.index(registry, asked.ready)},
            ),
        }
        unary = {name: partial(self._read, name, *row) for name, row in readings.items()}
        # Messages are parsed by the handlers, so that the key is checked first.
        return {
            **{name: grpc.unary_unary_rpc_method_handler(each) for name, each in unary.items()},
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    async def _read(
        self,
        method: str,
        asked: type[Message],
        answer: type[Message],
        read: Reading,
        data: bytes,
        rpc: Rpc,
    ) -> bytes:
        try:
            key = None if method in _PROBES else self._admit(rpc)[1].key
            value = read(self._registry.seen_by(key), _parse(asked, data))
        except Exception as error:
            await _abort(rpc, error)
        return ParseDict(value, answer(), ignore_unknown_fields=True).SerializeToString()

    async def _infer(self, data: bytes, rpc: Rpc) -> bytes:
        try:
            trace = _trace("ModelInfer", *self._admit(rpc))
            response = await self._run(_parse(pb.InferRequest, data), len(data), trace)
        except Exception as error:
            await _abort(rpc, error)
        rpc.set_trailing_metadata(tuple(trace.headers().items()))
        return response.SerializeToString()

    async def _stream(self, messages: AsyncIterator[bytes], rpc: Rpc) -> None:
        """Its requests run side by side, and one that fails leaves the stream open."""
        writing, room = asyncio.Lock(), asyncio.Semaphore(_MOST_IN_STREAM)

        async def write(response: pb.InferResponse, final: bool, error: str = "") -> None:
            response.parameters["triton_final_response"].bool_param = final
            message = pb.StreamResponse(error_message=error, infer_response=response)
            async with writing, asyncio.timeout(self._registry.api.send_timeout):
                await rpc.write(message.SerializeToString())

        async def serve(data: bytes) -> None:
            request = pb.InferRequest()
            try:
                request = _parse(pb.InferRequest, data)
                trace = _trace("ModelStreamInfer", *self._admit(rpc))  # a key may be revoked
                response = await self._run(request, len(data), trace, partial(write, final=False))
            except Exception as error:
                if headers.get("triton_grpc_error") == "true" or isinstance(error, TimeoutError):
                    raise
                await write(pb.InferResponse(id=request.id), True, as_request_error(error).message)
            else:
                await write(response, True)
            finally:
                room.release()

        try:
            headers, _ = self._admit(rpc)
            async with asyncio.TaskGroup() as tasks:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None) as reading:
                        self._reading.add(reading)
                        try:
                            async for data in messages:
                                await room.acquire()
                                tasks.create_task(serve(data))
                        finally:
                            self._reading.remove(reading)
            if reading.expired():
                raise Unavailable.because("it is shutting down")
        except ExceptionGroup as errors:
            stalled = Overloaded("the client has stopped reading (--send-timeout)")
            await _abort(rpc, stalled if errors.subgroup(TimeoutError) else errors.exceptions[0])
        except (HttpError, Unavailable) as error:
            await _abort(rpc, error)

    def _admit(self, rpc: Rpc) -> tuple[dict[str, str], Identity]:
        pairs = rpc.invocation_metadata() or ()
        headers = {key: value for key, value in pairs if isinstance(value, str)}
        return headers, self._registry.keys.identify(headers.get("authorization", ""))

    async def _run(
        self,
        request: pb.InferRequest,
        size: int,
        trace: RequestTrace,
        on_part: Callable[[pb.InferResponse], Awaitable[None]] | None = None,
    ) -> pb.InferResponse:
        caller.set(key := trace.identity.key)
        model = facts.find(self._registry.seen_by(key), request.model_name, request.model_version)
        workers = self._registry.workers
        inputs = await workers.in_proportion(
            size, lambda: tensors.read_inputs(model, _inputs(request))
        )
        if any("classification" in output.parameters for output in request.outputs):
            raise InvalidRequest("`classification` is not supported")
        names = tensors.check_outputs(model, [output.name for output in request.outputs])
        parameters = {name: _value(each) for name, each in request.parameters.items()}
        inference = tensors.read_parameters(parameters, trace)
        respond = partial(_response, model, request.id, names)
        if on_part:
            inference.on_part = lambda part: on_part(respond(part))
        outputs = await model.infer(inputs, inference)
        return await workers.in_proportion(tensors.size_of(outputs), lambda: respond(outputs))


def _trace(method: str, headers: dict[str, str], identity: Identity) -> RequestTrace:
    pairs = ((name.encode(), text.encode(errors="replace")) for name, text in headers.items())
    trace = RequestTrace.of(f"gRPC {method}", pairs)
    trace.identity = identity
    return trace


def _parse(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest("the message is not what this method takes") from None


async def _abort(rpc: Rpc, failure: Exception) -> None:
    error = as_request_error(failure)
    await rpc.abort(_CODES.get(tensors.status_of(error), grpc.StatusCode.INTERNAL), error.message)


def _value(parameter: pb.Parameter) -> object:
    field = parameter.WhichOneof("value")
    return getattr(parameter, field) if field else None


def _inputs(request: pb.InferRequest) -> Iterator[tensors.Input]:
    packed = request.raw_input_contents
    if packed and len(packed) != len(request.inputs):
        raise InvalidRequest(f"{len(request.inputs)} inputs have {len(packed)} raw_input_contents")
    for place, tensor in enumerate(request.inputs):
        data: bytes | list[Any]
        if packed:
            data = packed[place]
        else:
            data = [value for _, values in tensor.contents.ListFields() for value in values]
        yield tensors.Input(tensor.name, tensor.datatype, list(tensor.shape), data)


def _response(model: Model, id: str, names: list[str], outputs: Tensors) -> pb.InferResponse:
    specs = model.signature.outputs
    return pb.InferResponse(
        model_name=model.name,
        model_version=facts.MODEL_VERSION,
        id=id,
        outputs=[
            pb.Tensor(name=name, datatype=specs[name].datatype, shape=outputs[name].shape)
            for name in names
        ],
        raw_output_contents=[tensors.pack(outputs[name]) for name in names],
    )
