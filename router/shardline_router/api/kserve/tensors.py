"""KServe's tensors and reserved parameters, the same over HTTP and gRPC."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from shardline_router.errors import (
    InvalidRequest,
    Overloaded,
    RateLimited,
    RequestError,
    Unavailable,
)
from shardline_router.http import bounds
from shardline_router.http.body import given
from shardline_router.http.wire import HttpError
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import Tensor, Tensors, no_such_tensor, to_array
from shardline_router.signature import DATATYPES, TEXT
from shardline_router.telemetry.request_trace import RequestTrace

_LENGTH = struct.Struct("<I")
_MOST_DIMENSIONS = 16
_DEFAULT_LEVEL = 2  # of Triton's priorities, among which 1 is the most urgent


class Input(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | list[Any]  # packed, or else the elements, flat or nested


def status_of(error: RequestError) -> int:
    """As Triton answers, for whom a full queue is 503."""
    match error:
        case HttpError():
            return error.status
        case InvalidRequest():
            return 400
        case RateLimited():
            return 429
        case Overloaded() | Unavailable():
            return 503
    return 500


def read_inputs(model: Model, inputs: Iterable[Input]) -> Tensors:
    tensors: Tensors = {}
    for name, datatype, shape, data in inputs:
        if (spec := model.signature.inputs.get(name)) is None:
            raise no_such_tensor(name, model.signature.inputs)
        if name in tensors:
            raise InvalidRequest(f"`{name}` is given twice")
        if datatype != spec.datatype:
            raise InvalidRequest(f"`{name}` must be {spec.datatype}. {given(datatype)}")
        if len(shape) > _MOST_DIMENSIONS or min(shape, default=1) < 1:
            raise InvalidRequest(f"`{name}` must be {spec} and not empty. Given: {shape[:8]}")
        array = unpack(data, datatype, name) if isinstance(data, bytes) else data
        tensor = to_array(array, datatype, name, spec.binary)
        if tensor.size != prod(shape):
            raise InvalidRequest(f"`{name}` has {tensor.size} elements, but the shape {shape}")
        tensors[name] = tensor.reshape(shape)
    return tensors


def check_outputs(model: Model, names: Sequence[str]) -> list[str]:
    """Asking for none means all."""
    for name in names:
        if name not in model.signature.outputs:
            raise no_such_tensor(name, model.signature.outputs)
    return list(dict.fromkeys(names) or model.signature.outputs)


def read_parameters(parameters: Mapping[str, Any], trace: RequestTrace) -> Inference:
    """Those that the protocol does not reserve go to the model."""
    own = {
        name: value
        for name, value in parameters.items()
        if value is not None and not name.startswith("triton_")
    }
    level, microseconds = _count(own, "priority"), _count(own, "timeout")
    own.pop("binary_data_output", None)
    if any([own.pop(f"sequence_{name}", None) for name in ("id", "start", "end")]):  # noqa: C419
        raise InvalidRequest("`sequence_id` is not supported: no model keeps state between calls")
    priority = min((level or _DEFAULT_LEVEL) - _DEFAULT_LEVEL, bounds.PRIORITY)
    return Inference(trace, own, priority, microseconds / 1e6 or None)


def unpack(data: bytes, datatype: str, name: str) -> Tensor | list[bytes]:
    if datatype == TEXT:
        return list(_elements(data, name))
    dtype = np.dtype(DATATYPES[datatype])
    if len(data) % dtype.itemsize:
        raise InvalidRequest(f"`{name}` has {len(data)} bytes, which are no whole {datatype}s")
    return np.frombuffer(bytearray(data), dtype)


def pack(tensor: Tensor) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    elements = to_array(tensor, TEXT, "", binary=True).ravel().tolist()
    return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def listed(tensor: Tensor, name: str) -> list[Any]:
    """Its elements, for JSON."""
    try:
        tensor = to_array(tensor, TEXT, name) if tensor.dtype == object else tensor
    except InvalidRequest:
        raise InvalidRequest(f"`{name}` is not text: ask for it as binary data") from None
    elements: list[Any] = tensor.ravel().tolist()
    return elements


def size_of(tensors: Tensors) -> int:
    """Roughly in bytes, for deciding where to do the work."""
    return sum(
        tensor.nbytes + (sum(map(len, tensor.ravel().tolist())) if tensor.dtype == object else 0)
        for tensor in tensors.values()
    )


def _elements(data: bytes, name: str) -> Iterable[bytes]:
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise InvalidRequest(f"the length of an element of `{name}` runs past its data")
        yield data[start:end]


def _count(parameters: dict[str, Any], name: str) -> int:
    value = parameters.pop(name, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidRequest(f"`{name}` must be a whole number, 0 or more. {given(value)}", name)
    return value
