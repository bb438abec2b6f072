"""What an ONNX file takes and gives, and the files that it needs beside it."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.files import refuse_pointer

# ONNX's names, and KServe's.
_DATATYPES = {
    "BOOL": "BOOL",
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    "FLOAT16": "FP16",
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
    "STRING": "BYTES",
}


class GraphTensor(NamedTuple):
    datatype: str
    shape: tuple[int | str, ...]  # a free axis has a name, which may be empty
    optional: bool  # the graph has a value for it


class Graph(NamedTuple):
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    data_files: tuple[str, ...]  # from the graph's own folder

    @property
    def has_free_first_axis(self) -> bool:
        return all(isinstance(axis, str) for axis in self._first_axes(self.inputs, self.outputs))

    @property
    def shares_first_axis(self) -> bool:
        """Exporters often give an output's axis a name of its own, so only inputs are compared."""
        return self.has_free_first_axis and len(set(self._first_axes(self.inputs)) - {""}) <= 1

    @staticmethod
    def _first_axes(*sides: dict[str, GraphTensor]) -> list[int | str | None]:
        tensors = (each for side in sides for each in side.values() if not each.optional)
        return [each.shape[0] if each.shape else None for each in tensors]


def read_graph(path: Path) -> Graph:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise SetupError(f"{path} needs the extra `onnx`: pip install 'shardline[onnx]'")
    import onnx
    from google.protobuf.message import DecodeError

    refuse_pointer(path)
    try:
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise SetupError(f"{path} is not an ONNX model: {first_line(error)}") from None
    if not graph.output:
        raise SetupError(f"{path} has no outputs. Download or export it again.")
    defaults = {tensor.name for tensor in graph.initializer}

    def describe(values: Iterable[Any]) -> dict[str, GraphTensor]:
        tensors = {}
        for value in values:
            tensor = value.type.tensor_type
            kind = onnx.TensorProto.DataType.Name(tensor.elem_type)
            if kind not in _DATATYPES or not tensor.HasField("shape"):
                what = value.type.WhichOneof("value") if kind == "UNDEFINED" else kind
                raise SetupError(
                    f"`{value.name}` of {path} is {what}, and only tensors of a declared rank and "
                    f"of these types can be served: {', '.join(_DATATYPES)}"
                )
            shape = (d.dim_value if d.dim_value > 0 else d.dim_param for d in tensor.shape.dim)
            tensors[value.name] = GraphTensor(_DATATYPES[kind], (*shape,), value.name in defaults)
        return tensors

    return Graph(describe(graph.input), describe(graph.output), _data_files(graph, path))


def _data_files(graph: Any, path: Path) -> tuple[str, ...]:
    names = {
        entry.value
        for tensor in _constants(graph)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if (place := PurePosixPath(name)).is_absolute() or ".." in place.parts:
            raise SetupError(f"{path} names data outside its folder: {name}")
    return tuple(sorted(names))


def _constants(graph: Any) -> Iterable[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            yield from _constants(attribute.g)
