"""Named arrays whose first axis is their rows. `str` and `bytes` are in arrays of objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline_router.errors import GenerationError, InvalidRequest
from shardline_router.signature import DATATYPES, TEXT, TensorSpec

Tensor = NDArray[Any]
Tensors = dict[str, Tensor]

MOST_ROWS = 8192  # in one request, whose reply is far larger than its body

_DTYPES = {name: np.dtype(code) for name, code in DATATYPES.items()}
_WHOLE = ((int, np.integer), "whole numbers")
_ELEMENTS: dict[str, tuple[tuple[type, ...], str]] = {
    "O": ((str, bytes), "strings"),
    "b": ((bool, np.bool_), "booleans"),
    "i": _WHOLE,
    "u": _WHOLE,
    "f": ((float, int, np.floating, np.integer), "numbers"),
}


def to_array(value: object, datatype: str, name: str, binary: bool = False) -> Tensor:
    """Convert what loses nothing but precision, and refuse the rest."""
    dtype = _DTYPES[datatype]
    if isinstance(value, np.ndarray) and datatype != TEXT:
        if value.dtype == dtype:
            return value
        if np.can_cast(value.dtype, dtype) or value.dtype.kind == dtype.kind == "f":
            return value.astype(dtype)
    types, meaning = _ELEMENTS[dtype.kind]
    try:
        array = np.asarray(value, object)
        found = set(map(type, array.ravel().tolist()))
        if all(issubclass(each, types) for each in found):
            if datatype == TEXT:
                return array if found == {bytes if binary else str} else _recoded(array, binary)
            with np.errstate(over="raise"):
                return np.array(array.tolist(), dtype)
    except UnicodeDecodeError:
        raise InvalidRequest(f"`{name}` must hold text in UTF-8", name) from None
    except (ValueError, ArithmeticError):
        pass
    raise InvalidRequest(f"`{name}` must be a regular array of {meaning} that fit {datatype}", name)


def conform(values: Mapping[str, object], specs: Mapping[str, TensorSpec]) -> Tensors:
    """The tensors in their declared types and shapes. A lone value is one row."""
    tensors = {}
    for name, spec in specs.items():
        if name in values:
            array = to_array(values[name], spec.datatype, name, spec.binary)
            tensors[name] = _shaped(array, spec, name)
        elif not spec.optional:
            raise InvalidRequest(f"`{name}` ({spec}) is missing", name)
    if len(tensors) < len(values):
        raise no_such_tensor(next(name for name in values if name not in specs), specs)
    return tensors


def conform_outputs(
    model: str,
    values: Mapping[str, object],
    specs: Mapping[str, TensorSpec],
    rows: int | None = None,
) -> Tensors:
    """As `conform`, where a fault is the model's. `rows` are those of a batch."""
    try:
        tensors = conform(values, specs)
    except InvalidRequest as error:
        raise GenerationError(f"{model} gave a wrong output: {error.message}") from None
    for name, tensor in tensors.items():
        if rows is not None and len(tensor) != rows:
            wrong = f"{len(tensor)} rows of `{name}` for a batch of {rows}"
            raise GenerationError(f"{model} gave {wrong}")
    return tensors


def no_such_tensor(name: str, specs: Mapping[str, TensorSpec]) -> InvalidRequest:
    return InvalidRequest(f"there is no tensor `{str(name)[:40]}`, only {', '.join(specs)}")


def row_count(tensors: Tensors) -> int:
    return max((len(tensor) for tensor in tensors.values() if tensor.ndim), default=1)


def same_rows(tensors: Tensors) -> Tensors:
    """A tensor of one row stands for every row, as one query does for its documents."""
    rows = row_count(tensors)
    for name, tensor in tensors.items():
        if len(tensor) not in (1, rows):
            raise InvalidRequest(f"`{name}` must have 1 row or {rows}. Given: {len(tensor)}", name)
    return {
        name: tensor if len(tensor) == rows else np.broadcast_to(tensor, (rows, *tensor.shape[1:]))
        for name, tensor in tensors.items()
    }


def take(tensors: Tensors, rows: slice) -> Tensors:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def join(pieces: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _recoded(array: Tensor, binary: bool) -> Tensor:
    def recode(element: str | bytes) -> str | bytes:
        if isinstance(element, str):
            return element.encode(errors="replace") if binary else element
        return element if binary else element.decode()

    return np.array(list(map(recode, array.ravel().tolist())), object).reshape(array.shape)


def _shaped(array: Tensor, spec: TensorSpec, name: str) -> Tensor:
    if array.ndim == 0 and spec.shape:
        array = array.reshape(1)
    if not spec.admits(array.shape):
        raise InvalidRequest(f"`{name}` must be {spec}. Given: {list(array.shape)}", name)
    if not spec.has_rows:
        return array
    if not 0 < len(array) <= MOST_ROWS:
        raise InvalidRequest(f"`{name}` must have 1 to {MOST_ROWS} rows. Given: {len(array)}", name)
    return array if array.ndim == 1 + len(spec.dims) else array.reshape(-1, *spec.dims)
