"""For checking kernels: the formats' layouts, random matrices in any, and random recurrences."""

from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from shardline_checkpoint.formats import rounded
from shardline_checkpoint.packing import PackedLayout
from shardline_shards.backends.packed import Packed
from shardline_shards.backends.recurrence import Recurrence

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
_k_quant = partial(PackedLayout, scale_type="int8", super_type="float16", super_size=256)
_half = partial(PackedLayout, scale_type="float16")
_NVFP4 = PackedLayout(
    bits=4, values="codebook", group_size=16, scale_type="float8_e4m3fn", super_type="float32"
)

LAYOUTS = {
    "nf4": PackedLayout(bits=4, values="codebook", group_size=64),
    "searched-int4": rounded.INT4.layout,
    "int8-row": PackedLayout(bits=8, zero=128),
    "fp8-row": PackedLayout(bits=8, values="float8_e4m3fn"),
    "fp8-block": PackedLayout(bits=8, values="float8_e4m3fn", group_size=128),
    "fp8-e5m2": PackedLayout(bits=8, values="float8_e5m2", scale_type="bfloat16"),
    "awq": _half(bits=4, has_zeros=True, group_size=128),
    "awq-row": _half(bits=4, has_zeros=True),
    "gptq-8": _half(bits=8, has_zeros=True, group_size=32),
    "gptq-desc-act": _half(bits=4, has_zeros=True, indexed_groups=5),
    "int4": PackedLayout(bits=4, zero=8, group_size=64, scale_type="bfloat16"),
    "mxfp4": PackedLayout(bits=4, values="codebook", group_size=32, scale_type="float8_e8m0fnu"),
    "nvfp4": _NVFP4,
    "nvfp4-divided": replace(_NVFP4, super_divides=True),
    "q4_0": _half(bits=4, zero=8, group_size=32),
    "q4_1": _half(bits=4, group_size=32, has_minimums=True),
    "q5_0": _half(bits=5, zero=16, group_size=32),
    "q5_1": _half(bits=5, group_size=32, has_minimums=True),
    "q8_0": _half(bits=8, zero=128, group_size=32),
    # A K-quant subtracts its minimums, so its `super_minimums` are -dmin.
    "q2_k": _k_quant(bits=2, group_size=16, has_minimums=True, scale_type="uint4"),
    "q3_k": _k_quant(bits=3, zero=4, group_size=16),
    "q4_k": _k_quant(bits=4, group_size=32, has_minimums=True),
    "q5_k": _k_quant(bits=5, group_size=32, has_minimums=True),
    "q6_k": _k_quant(bits=6, zero=32, group_size=16),
}


def random_packed(
    layout: PackedLayout, rows: int, inputs: int, generator: Generator | None = None
) -> Packed:
    """Its products with unit normal inputs are of the order of 1."""
    codes = torch.randint(1 << layout.bits, (rows, inputs), dtype=torch.uint8, generator=generator)
    if layout.values.startswith("float8"):
        codes[~codes.view(getattr(torch, layout.values)).float().isfinite()] = 0
    tensors = {
        name: _random_tensor(layout, name, kind, shape, generator).to(getattr(torch, kind))
        for name, (kind, shape) in layout.tensors(rows, inputs).items()
        if not name.endswith("codes")
    }
    squares = Packed.from_codes(layout, codes, **tensors).unpack().square()
    size = (squares.mean() * inputs).sqrt().nan_to_num(1).clamp(min=1e-3)
    factor, level = (
        size if layout.super_divides else 1 / size,
        "super_" if layout.super_type else "",
    )
    for name in tensors.keys() & {f"{level}scales", f"{level}minimums"}:
        tensors[name] = (tensors[name].float() * factor).to(tensors[name].dtype)
    return Packed.from_codes(layout, codes, **tensors)


def _random_tensor(
    layout: PackedLayout, name: str, kind: str, shape: tuple[int, ...], generator: Generator | None
) -> Tensor:
    if name == "codebook":
        if layout.scale_type.startswith("float8"):
            return torch.tensor(E2M1)
        if layout == rounded.INT4.layout:
            return torch.tensor(rounded.INT4_CODEBOOK)
        spread = torch.linspace(-1, 1, shape[0])[torch.randperm(shape[0], generator=generator)]
        return spread * (1 - torch.rand(shape, generator=generator) / 10)
    if name == "group_index":
        return torch.randperm(shape[0], generator=generator) % layout.indexed_groups
    if kind == "uint8":
        return torch.randint(
            1 << layout.bits if name == "zeros" else 256, shape, generator=generator
        )
    if kind == "int8":
        low, high = (0, 64) if layout.has_minimums else (-128, 128)
        return torch.randint(low, high, shape, generator=generator)
    factors = torch.rand(shape, generator=generator) * 1.5 + 0.5
    return factors * -(1 << layout.bits - 1) if name.endswith("minimums") else factors


def random_recurrence(
    delta_rule: bool,
    heads: int,
    groups: int,
    key_size: int,
    value_size: int,
    taps: int,
    step_limits: tuple[float, float] = (0.0, torch.inf),
    *,
    generator: Generator | None = None,
    device: torch.device | None = None,
) -> Recurrence:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    channels = 2 * groups * key_size + heads * value_size
    return Recurrence(
        delta_rule=delta_rule,
        heads=heads,
        groups=groups,
        key_size=key_size,
        value_size=value_size,
        filter=normal(taps, channels) / 3,
        filter_bias=normal(channels) / 4,
        rate=-normal(heads).abs() / 8,
        step_bias=normal(heads) - 1,
        skip=normal(heads) * (not delta_rule),
        step_limits=step_limits,
    )
