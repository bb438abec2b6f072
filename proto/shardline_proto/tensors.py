"""Arrays as messages. Text and binary data are `str` and `bytes`, in arrays of objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline_proto.shard_pb2 import NamedTensor


def encode(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NamedTensor]:
    return {name: _encode(array) for name, array in arrays.items()}


def decode(messages: Mapping[str, NamedTensor]) -> dict[str, NDArray[Any]]:
    return {name: _decode(each).reshape(tuple(each.shape)) for name, each in messages.items()}


def _encode(array: NDArray[Any]) -> NamedTensor:
    if array.dtype != object:
        return NamedTensor(dtype=array.dtype.str, shape=array.shape, data=array.tobytes())
    elements = array.ravel().tolist()
    if all(isinstance(each, str) for each in elements):
        encoded = [each.encode(errors="replace") for each in elements]
        return NamedTensor(dtype="str", shape=array.shape, elements=encoded)
    return NamedTensor(dtype="bytes", shape=array.shape, elements=elements)


def _decode(message: NamedTensor) -> NDArray[Any]:
    if message.dtype == "str":
        return np.array([each.decode() for each in message.elements], object)
    if message.dtype == "bytes":
        return np.array(list(message.elements), object)
    return np.frombuffer(bytearray(message.data), message.dtype)
