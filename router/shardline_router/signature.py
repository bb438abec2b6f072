"""The tensors that a model takes and gives. The launcher imports this, so it stays light."""

from typing import NamedTuple

TEXT = "BYTES"
# KServe's names, and numpy's.
DATATYPES = {
    "BOOL": "?",
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    TEXT: "O",
}


class TensorSpec(NamedTuple):
    """`dims` is the shape of one row, or of the whole if it has no rows. -1 is any size."""

    datatype: str
    dims: tuple[int, ...] = ()
    optional: bool = False
    binary: bool = False  # its BYTES are `bytes`, and not `str`
    has_rows: bool = True

    def __str__(self) -> str:
        axes = ("n", *self.dims) if self.has_rows else self.dims
        return f"{self.datatype} [{', '.join(map(str, axes))}]"

    @property
    def shape(self) -> tuple[int, ...]:
        return (-1, *self.dims) if self.has_rows else self.dims

    def admits(self, shape: tuple[int, ...]) -> bool:
        """One value a row may also come as [n, 1], which is how Triton's clients send it."""
        if self.has_rows and shape and {shape[1:], self.dims} == {(), (1,)}:
            return True
        return len(shape) == len(self.shape) and all(
            ours == theirs or -1 in (ours, theirs)
            for ours, theirs in zip(self.shape, shape, strict=True)
        )


class Signature(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    @property
    def has_rows(self) -> bool:
        return all(spec.has_rows for side in self for spec in side.values())


RERANKING = Signature(
    {"query": TensorSpec(TEXT), "text": TensorSpec(TEXT)}, {"score": TensorSpec("FP32")}
)
GENERATION = Signature(
    {
        "text_input": TensorSpec(TEXT),
        # Options, as the clients of Triton's vLLM and TensorRT-LLM backends send them.
        "sampling_parameters": TensorSpec(TEXT, optional=True),
        "max_tokens": TensorSpec("INT32", optional=True),
        "stream": TensorSpec("BOOL", optional=True),
        "exclude_input_in_output": TensorSpec("BOOL", optional=True),
    },
    {"text_output": TensorSpec(TEXT)},
)


def embedding(width: int) -> Signature:
    return Signature({"text": TensorSpec(TEXT)}, {"embedding": TensorSpec("FP32", (width,))})


def classification(labels: int) -> Signature:
    inputs = {"text": TensorSpec(TEXT), "text_pair": TensorSpec(TEXT, optional=True)}
    return Signature(inputs, {"scores": TensorSpec("FP32", (labels,))})
