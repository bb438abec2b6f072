"""bitsandbytes' forms: made from a slice of floats, or sliced from a saved checkpoint.

Either way a rank gets exactly its part of what the whole matrix would have become.
"""

import json
from typing import Literal

import torch
from torch import Tensor

from shardline_checkpoint.config import Quantize
from shardline_checkpoint.describe import check_blocks
from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.layout import Piece, Projection
from shardline_shards.backends.packed import QUANTIZATION_BLOCK, EightBit, FourBit
from shardline_shards.errors import is_out_of_memory
from shardline_shards.weights.tensors import Tensors, mismatch

_KINDS: tuple[Literal["nf4", "fp4"], ...] = ("nf4", "fp4")
# How the name of a tensor ends that only this form has.
_MARKS: dict[Quantize, str] = {
    "bitsandbytes": ".SCB",
    "bitsandbytes-nf4": ".bitsandbytes__nf4",
    "bitsandbytes-fp4": ".bitsandbytes__fp4",
}


def quantize(
    rows: Tensor, columns: range, mode: Quantize, device: torch.device, dtype: torch.dtype
) -> FourBit | EightBit:
    """Quantise `columns` of some whole rows."""
    from bitsandbytes import functional  # optional, and slow to import

    if mode == "bitsandbytes":
        # The scale comes from the whole row. bitsandbytes takes int8 from float16 alone.
        whole = rows.to(device, dtype).half().contiguous()
        codes, scales, _ = functional.int8_vectorwise_quant(whole, threshold=0.0)
        return EightBit(codes[:, as_slice(columns)].contiguous(), scales)
    kind: Literal["nf4", "fp4"] = "nf4" if mode == "bitsandbytes-nf4" else "fp4"
    part = rows[:, as_slice(columns)].to(device, dtype).contiguous()
    codes, state = functional.quantize_4bit(part, blocksize=QUANTIZATION_BLOCK, quant_type=kind)
    return FourBit(kind, codes.view(len(rows), -1), state.absmax.view(len(rows), -1), state.code)


def check_saved_form(tensors: Tensors, claimed: Quantize | None) -> None:
    """The memory plan and /info go by config.json, which a merge or a copy can leave stale."""
    found = [mode for mode, mark in _MARKS.items() if any(name.endswith(mark) for name in tensors)]
    if found != ([claimed] if claimed else []):
        raise SetupError(
            f"The weights are {' and '.join(found) or 'not quantised'}, but `quantization_config` "
            f"in config.json {f'says {claimed}' if claimed else 'is missing'}. "
            f"{'Restore' if found else 'Remove'} that option."
        )


def read_saved(tensors: Tensors, piece: Piece, projection: Projection) -> FourBit | EightBit | None:
    """A view of the piece, if the checkpoint holds it quantised."""
    rows, columns = as_slice(piece.rows), projection.columns
    weight = f"{piece.name}.weight"
    if f"{piece.name}.SCB" in tensors:
        layout = f"{piece.name}.weight_format"
        if layout in tensors and tensors.view(layout).item() != 0:
            raise SetupError(f"{weight} is saved in a GPU's own int8 layout. Save the model again.")
        codes = tensors.view(weight, piece.outputs, projection.inputs)
        if codes.dtype != torch.int8:
            raise _damaged(weight, f"it holds {codes.dtype} values")
        scales = tensors.view(f"{piece.name}.SCB", piece.outputs)
        return EightBit(codes[rows, as_slice(columns)], scales[rows].float())
    for kind in _KINDS:
        if f"{weight}.quant_state.bitsandbytes__{kind}" in tensors:
            check_blocks(projection)
            try:
                whole = _read_four_bit(tensors, weight, kind, (piece.outputs, projection.inputs))
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                raise _damaged(weight, first_line(error)) from None
            codes = whole.codes[rows, as_slice(columns, 2)]
            scales = whole.scales[rows, as_slice(columns, QUANTIZATION_BLOCK)]
            return FourBit(kind, codes, scales, whole.codebook)
    return None


def as_slice(span: range, per: int = 1) -> slice:
    return slice(span.start // per, span.stop // per)


def _damaged(name: str, how: str) -> SetupError:
    return SetupError(
        f"{name} is not as bitsandbytes saves it ({how}). "
        "Use the unquantised checkpoint, with --quantize."
    )


def _read_four_bit(
    tensors: Tensors, name: str, kind: Literal["nf4", "fp4"], shape: tuple[int, int]
) -> FourBit:
    state = json.loads(bytes(tensors.view(f"{name}.quant_state.bitsandbytes__{kind}").tolist()))
    if tuple(state["shape"]) != shape:
        raise mismatch(f"{name} has shape {state['shape']} instead of {list(shape)}")
    if state["blocksize"] % QUANTIZATION_BLOCK:
        raise SetupError(
            f"{name} is saved in blocks of {state['blocksize']}, not a multiple of "
            f"{QUANTIZATION_BLOCK}. Use the unquantised checkpoint, with --quantize."
        )
    scales = tensors.view(f"{name}.absmax")
    if "nested_offset" in state:
        # Double quantisation: the scales' own blocks ignore rows, so they expand before any cut.
        outer = tensors.view(f"{name}.nested_absmax").repeat_interleave(state["nested_blocksize"])
        inner = tensors.view(f"{name}.nested_quant_map").index_select(0, scales.int())
        scales = inner * outer[: len(inner)] + state["nested_offset"]
    scales = scales.float().repeat_interleave(state["blocksize"] // QUANTIZATION_BLOCK)
    blocks = shape[1] // QUANTIZATION_BLOCK  # in a row
    return FourBit(
        kind,
        tensors.view(name).flatten().view(torch.uint8).view(shape[0], shape[1] // 2),
        scales[: shape[0] * blocks].view(shape[0], blocks),
        tensors.view(f"{name}.quant_map", 16).to(torch.float32, copy=True),
    )
