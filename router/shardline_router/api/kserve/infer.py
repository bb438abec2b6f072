"""The bodies of KServe's infer over HTTP: JSON, which binary tensors may follow."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import Field
from starlette.responses import Response

from shardline_router.api.kserve.facts import MODEL_VERSION
from shardline_router.api.kserve.tensors import (
    Input,
    check_outputs,
    listed,
    pack,
    read_inputs,
    unpack,
)
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields, Integer, Items, given, parse_object, validate
from shardline_router.http.wire import HttpError, dump, json_response
from shardline_router.inference.model import Model
from shardline_router.inference.tensors import Tensors
from shardline_router.signature import TEXT

JSON_LENGTH = "Inference-Header-Content-Length"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class InputParameters(Fields):
    binary_data_size: Integer | None = Field(None, ge=0, description="Its bytes after the JSON.")


class InputTensor(Fields):
    name: str = Field(description="One of the model's inputs.")
    datatype: str = Field(description="Such as BYTES, INT64 or FP32.")
    shape: Items[Integer] = Field(description="Its size on each axis.")
    data: list[Any] | None = Field(None, description="Row-major, flat or nested.")
    parameters: InputParameters | None = Field(None, description="For data sent as binary.")


class OutputParameters(Fields):
    binary_data: bool | None = Field(None, description="Return it as bytes after the JSON.")
    classification: Integer = Field(0, le=0, description="Not supported: refused.")


class WantedOutput(Fields):
    name: str = Field(description="One of the model's outputs.")
    parameters: OutputParameters | None = Field(None, description="How it is returned.")


class InferBody(Fields):
    id: str = Field("", description="Returned as it is.")
    parameters: dict[str, Any] = Field({}, description="priority, timeout, and the model's own.")
    inputs: Items[InputTensor] = Field(description="The tensors that the model takes.")
    outputs: Items[WantedOutput] = Field([], description="The tensors to return. By default all.")


class Asked(NamedTuple):
    id: str
    parameters: dict[str, Any]
    inputs: Tensors
    outputs: dict[str, bool]  # whether each goes back as binary


def read_infer(model: Model, raw: bytes, headers: Mapping[str, str], limit: int) -> Asked:
    raw = _inflated(raw, headers.get("content-encoding", "identity"), limit)
    length = headers.get(JSON_LENGTH, str(len(raw)))
    if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(raw)):
        raise InvalidRequest(f"{JSON_LENGTH} must be 0 to the body's {len(raw)}. {given(length)}")
    if JSON_LENGTH in headers and int(length) == 0:
        return _read_bare(model, raw)
    body = validate(InferBody, parse_object(raw[: int(length)]))
    inputs = read_inputs(model, _inputs(body, raw[int(length) :]))
    names = check_outputs(model, [output.name for output in body.outputs])
    binary = dict.fromkeys(names, body.parameters.get("binary_data_output") is True)
    for output in body.outputs:
        if output.parameters and output.parameters.binary_data is not None:
            binary[output.name] = output.parameters.binary_data
    return Asked(body.id, body.parameters, inputs, binary)


def envelope(model: Model, id: str) -> dict[str, Any]:
    return {"model_name": model.name, "model_version": MODEL_VERSION} | ({"id": id} if id else {})


def write_infer(model: Model, asked: Asked, outputs: Tensors) -> Response:
    entries, packed = [], []
    for name, binary in asked.outputs.items():
        tensor = outputs[name]
        datatype = model.signature.outputs[name].datatype
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.shape}
        if binary:
            packed.append(pack(tensor))
            entry["parameters"] = {"binary_data_size": len(packed[-1])}
        else:
            entry["data"] = listed(tensor, name)
        entries.append(entry)
    head = dump({**envelope(model, asked.id), "outputs": entries})
    if not packed:
        return json_response(head)
    headers = {JSON_LENGTH: str(len(head))}
    return Response(b"".join([head, *packed]), 200, headers, "application/octet-stream")


def _inputs(body: InferBody, binary: bytes) -> Iterator[Input]:
    offset = 0
    for tensor in body.inputs:
        name = tensor.name[:40]
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (size is None) == (tensor.data is None):
            raise InvalidRequest(f"`{name}` needs either `data` or `parameters.binary_data_size`")
        if size is not None and size > (left := len(binary) - offset):
            raise InvalidRequest(f"`{name}` has a binary_data_size of {size}, and {left} bytes")
        data = binary[offset : (offset := offset + (size or 0))]
        yield Input(tensor.name, tensor.datatype, tensor.shape, tensor.data or data)
    if offset < len(binary):
        raise InvalidRequest(f"{len(binary)} bytes follow the JSON, and its tensors have {offset}")


def _read_bare(model: Model, raw: bytes) -> Asked:
    """With no JSON, the body is one row of the model's only input."""
    required = [(name, spec) for name, spec in model.signature.inputs.items() if not spec.optional]
    if len(required) != 1:
        raise InvalidRequest(f"a {JSON_LENGTH} of 0 needs a model with one input")
    name, spec = required[0]
    text = spec.datatype == TEXT
    values = [raw] if text else unpack(raw, spec.datatype, name)
    inputs = read_inputs(model, [Input(name, spec.datatype, [1, len(values)], list(values))])
    return Asked("", {}, inputs, dict.fromkeys(model.signature.outputs, True))


def _inflated(raw: bytes, encoding: str, limit: int) -> bytes:
    if encoding.lower() == "identity":
        return raw
    if encoding.lower() not in ("gzip", "deflate"):
        raise HttpError(415, "encoding", f"the encodings are gzip and deflate. {given(encoding)}")
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        inflated = inflater.decompress(raw, limit + 1)
    except zlib.error:
        raise InvalidRequest(f"the body is not valid {encoding.lower()}") from None
    if len(inflated) > limit:
        message = f"the body is limited to {limit} bytes (--payload-limit), once decompressed"
        raise HttpError(413, "payload_too_large", message)
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequest(f"the body is not one whole stream of {encoding.lower()}")
    return inflated
