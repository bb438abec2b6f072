"""The sampler's reductions. One program takes a whole row, so its neighbours change no bit."""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shards.backends.reductions import UNIT, Reductions

COLUMNS_AT_ONCE = 4096
_UNIT = tl.constexpr(UNIT)


class CudaReductions(Reductions):
    def total(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[:-1])
        _launch(_total, x, out)
        return out

    def softmax(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        _launch(_softmax, x, out, False)
        return out

    def log_softmax(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        _launch(_softmax, x, out, True)
        return out

    def threshold(self, merits: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        out = torch.empty_like(shares)
        _launch(_threshold, merits, weights, shares, out)
        return out


def _launch(kernel: triton.JITFunction, x: Tensor, *others: object) -> None:
    width = x.shape[-1]
    at_once = min(triton.next_power_of_2(width), COLUMNS_AT_ONCE)
    kernel[(x.numel() // width,)](x, *others, width, at_once, num_warps=max(at_once // 256, 1))


@triton.jit
def _piece(x, start, other, width: tl.constexpr, at_once: tl.constexpr):
    """Some columns of the program's row, with `other` past its end."""
    columns = start + tl.arange(0, at_once)
    return tl.load(x + tl.program_id(0).to(tl.int64) * width + columns, columns < width, other)


@triton.jit
def _total(x, out, width: tl.constexpr, at_once: tl.constexpr):
    sums = tl.zeros([at_once], tl.float32)
    for start in range(0, width, at_once):
        sums += _piece(x, start, 0.0, width, at_once)
    tl.store(out + tl.program_id(0), tl.sum(sums))


@triton.jit
def _softmax(x, out, log: tl.constexpr, width: tl.constexpr, at_once: tl.constexpr):
    peaks, sums = tl.full([at_once], float("-inf"), tl.float32), tl.zeros([at_once], tl.float32)
    for start in range(0, width, at_once):
        peaks = tl.maximum(peaks, _piece(x, start, float("-inf"), width, at_once))
    peak = tl.max(peaks)
    for start in range(0, width, at_once):
        sums += tl.exp(_piece(x, start, float("-inf"), width, at_once) - peak)
    total = tl.sum(sums)
    for start in range(0, width, at_once):
        shifted, columns = (
            _piece(x, start, peak, width, at_once) - peak,
            start + tl.arange(0, at_once),
        )
        result = shifted - tl.log(total) if log else tl.exp(shifted) / total
        tl.store(out + tl.program_id(0).to(tl.int64) * width + columns, result, columns < width)


@triton.jit
def _flipped(bits):
    """From a float's bits to an int32 that sorts as the float does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _units(weights, start, width: tl.constexpr, at_once: tl.constexpr):
    return (_piece(weights, start, 0.0, width, at_once) * _UNIT).to(tl.int64)


@triton.jit
def _threshold(merits, weights, shares, out, width: tl.constexpr, at_once: tl.constexpr):
    """Sorts nothing: each pass over the row tries three keys, and so settles two bits."""
    held = tl.zeros([at_once], tl.int64)
    for start in range(0, width, at_once):
        held += _units(weights, start, width, at_once)
    share = tl.load(shares + tl.program_id(0)).to(tl.float64)
    goal = tl.maximum(tl.ceil(tl.sum(held).to(tl.float64) * share).to(tl.int64), 1)

    found, step = tl.full([], -(1 << 31), tl.int32), tl.full([], 1 << 30, tl.int32)
    while step > 0:
        first = found + step
        second = first + step
        third = second + step
        low, middle, high = tl.zeros_like(held), tl.zeros_like(held), tl.zeros_like(held)
        for start in range(0, width, at_once):
            keys = _flipped(_piece(merits, start, 0.0, width, at_once).to(tl.int32, bitcast=True))
            units = _units(weights, start, width, at_once)
            low += tl.where(keys >= first, units, 0)
            middle += tl.where(keys >= second, units, 0)
            high += tl.where(keys >= third, units, 0)
        found = tl.where(tl.sum(low) >= goal, first, found)
        found = tl.where(tl.sum(middle) >= goal, second, found)
        found = tl.where(tl.sum(high) >= goal, third, found)
        step >>= 2
    tl.store(out + tl.program_id(0), _flipped(found).to(tl.float32, bitcast=True))
