"""bitsandbytes' int8, NF4 and FP4."""

import json

import torch
from torch import Tensor

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.formats.bitsandbytes import Bitsandbytes
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.packed import Packed
from shardline_shards.errors import is_out_of_memory
from shardline_shards.weights.tensors import CheckpointTensors, mismatch

_REMEDY = "Use the unquantised checkpoint, with --quantize."


def quantize(form: Bitsandbytes, rows: Tensor, columns: range, backend: AnyBackend) -> Packed:
    from bitsandbytes import functional  # optional, and slow to import

    if form.kind == "int8":
        # The scale comes from the whole row. bitsandbytes takes int8 from float16 alone.
        whole = rows.to(backend.device, backend.dtype).half().contiguous()
        codes, scales, _ = functional.int8_vectorwise_quant(whole, threshold=0.0)
        return _eight_bit(form, codes[:, as_slice(columns)].contiguous(), scales)
    part = rows[:, as_slice(columns)].to(backend.device, backend.dtype).contiguous()
    codes, state = functional.quantize_4bit(part, blocksize=form.group_size, quant_type=form.kind)
    scales = state.absmax.view(len(rows), -1)
    return _four_bit(form, codes.view(len(rows), -1), scales, state.code)


def read(
    form: Bitsandbytes, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Packed:
    try:
        if form.kind == "int8":
            return _read_int8(form, tensors, piece, projection)
        return _read_four_bit(form, tensors, piece, projection)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(
            f"{piece.name}.weight is not as bitsandbytes saves it ({first_line(error)}). {_REMEDY}"
        ) from None


def _read_int8(
    form: Bitsandbytes, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Packed:
    name, rows = f"{piece.name}.weight", as_slice(piece.rows)
    if f"{name}_format" in tensors and tensors.view(f"{name}_format").item() != 0:
        raise SetupError(f"{name} is saved in a GPU's own int8 layout. Save the model again.")
    codes = tensors.view(name, piece.outputs, projection.inputs)
    if codes.dtype != torch.int8:
        raise TypeError(f"it holds {codes.dtype} values")
    scales = tensors.view(f"{piece.name}.SCB", piece.outputs)
    return _eight_bit(form, codes[rows, as_slice(projection.columns)], scales[rows].float())


def _read_four_bit(
    form: Bitsandbytes, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Packed:
    name, block = f"{piece.name}.weight", form.group_size
    outputs, inputs = piece.outputs, projection.inputs
    state = json.loads(bytes(tensors.view(piece.name + form.markers[0]).tolist()))
    if state["shape"] != [outputs, inputs]:
        raise mismatch(f"{name} has shape {state['shape']} instead of {[outputs, inputs]}")
    if state["blocksize"] % block:
        raise SetupError(
            f"{name} is saved in blocks of {state['blocksize']}, not a multiple of {block}. "
            + _REMEDY
        )
    scales = tensors.view(f"{name}.absmax")
    if "nested_offset" in state:
        # Double quantisation: the scales' own blocks ignore rows, so they expand before any cut.
        outer = tensors.view(f"{name}.nested_absmax").repeat_interleave(state["nested_blocksize"])
        inner = tensors.view(f"{name}.nested_quant_map").index_select(0, scales.int())
        scales = inner * outer[: len(inner)] + state["nested_offset"]
    scales = scales.float().repeat_interleave(state["blocksize"] // block)
    scales = scales[: outputs * inputs // block].view(outputs, inputs // block)
    codes = tensors.view(name).flatten().view(torch.uint8).view(outputs, inputs // 2)
    rows, columns = as_slice(piece.rows), projection.columns
    codebook = tensors.view(f"{name}.quant_map", 16).to(torch.float32, copy=True)
    codes, scales = codes[rows, as_slice(columns, 2)], scales[rows, as_slice(columns, block)]
    return _four_bit(form, codes, scales, codebook)


def _eight_bit(form: Bitsandbytes, codes: Tensor, peaks: Tensor) -> Packed:
    unsigned = codes.view(torch.uint8) ^ 128
    return Packed.from_codes(form.layout, unsigned, scales=peaks.unsqueeze(1) / 127)


def _four_bit(form: Bitsandbytes, codes: Tensor, scales: Tensor, codebook: Tensor) -> Packed:
    swapped = codes >> 4 | codes << 4  # bitsandbytes puts the first code in the high half
    return Packed(form.layout, 2 * codes.shape[1], swapped, scales, codebook=codebook)
