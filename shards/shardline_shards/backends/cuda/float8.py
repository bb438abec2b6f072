"""8-bit floats, held as uint8 and converted by their bits: before sm_89, GPUs have no e4m3."""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

SCALED_TOGETHER = 128  # activations of a row, so that an outlier costs only its neighbours
_TILES_AT_ONCE = 8
_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Activations in e4m3, and their float32 scales: [rows, width / SCALED_TOGETHER]."""
    (rows, width), codes = x.shape, torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(rows, tiles := triton.cdiv(width, SCALED_TOGETHER), dtype=torch.float32)
    grid = rows, triton.cdiv(tiles, _TILES_AT_ONCE)
    _round[grid](x, codes, scales, width, tiles, SCALED_TOGETHER, _TILES_AT_ONCE)
    return codes, scales


def as_operand(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if _is_float8(tensor) else tensor


def type_name(tensor: Tensor) -> str:
    """The `kind` that `widen` and `narrow` need to be told."""
    return str(tensor.dtype).removeprefix("torch.")


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


@triton.jit
def _round(
    x,
    codes,
    scales,
    width: tl.constexpr,
    tiles: tl.constexpr,
    together: tl.constexpr,
    at_once: tl.constexpr,
):
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * at_once + tl.arange(0, at_once)
    columns = own[:, None] * together + tl.arange(0, together)[None, :]
    values = tl.load(x + row * width + columns, columns < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / _LARGEST
    scale += tl.sum(values * 0, 1)  # a maximum skips NaN, and `narrow` would hide it
    held = narrow(values / scale[:, None], "float8_e4m3fn")
    tl.store(codes + row * width + columns, held, columns < width)
    tl.store(scales + row * tiles + own, scale, own < tiles)


@triton.jit
def widen(held, kind: tl.constexpr):
    """An 8-bit float in a wider type, exactly, though e4m3's NaN reads as 480. Others pass.

    Callers mark `kind` as a constexpr: before 3.7, Triton cannot pass on a plain string attribute.
    """
    if kind == "float8_e5m2":  # the high byte of a float16
        wide = (held.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif kind == "float8_e4m3fn":  # a float16's exponent has one more bit, and 8 more of bias
        bits = held.to(tl.uint16)
        wide = ((bits + (bits & 0x80)) << 7).to(tl.float16, bitcast=True) * 256
    elif kind == "float8_e8m0fnu":  # a float32's exponent, where 0 is the subnormal 2 ** -127
        wide = tl.maximum(held.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        wide = held
    return wide


@triton.jit
def narrow(x, kind: tl.constexpr):
    """The nearest finite 8-bit float, ties to even. For another kind, x passes."""
    if kind == "float8_e4m3fn":
        held = _rounded(x.to(tl.float32), 3, 7, 0x7E)
    elif kind == "float8_e5m2":
        held = _rounded(x.to(tl.float32), 2, 15, 0x7B)
    else:
        held = x
    return held


@triton.jit
def _rounded(x, mantissa: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr):
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    dropped: tl.constexpr = 23 - mantissa
    nudged = size + (size >> dropped & 1) + ((1 << dropped - 1) - 1)
    normal = (nudged >> dropped) - (127 - bias << mantissa)
    # Adding a float32 whose last bit is worth the least subnormal leaves the code in the low bits.
    addend: tl.constexpr = 2.0 ** (24 - bias - mantissa)
    subnormal = (tl.abs(x) + addend).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < (128 - bias << 23), subnormal, tl.minimum(normal, largest))
    return (code | bits >> 24 & 0x80).to(tl.uint8)
