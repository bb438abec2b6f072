"""A random weight in each layout that a format maps onto."""

from dataclasses import replace

import torch

from shardline_checkpoint.packing import PackedLayout
from shardline_shards.backends.packed import Packed, stack

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
_K = {"scale_type": "int8", "super_type": "float16", "super_size": 256}
_HALF = {"scale_type": "float16"}
_NVFP4 = PackedLayout(
    bits=4, values="codebook", group_size=16, scale_type="float8_e4m3fn", super_type="float32"
)

LAYOUTS = {
    "nf4": PackedLayout(bits=4, values="codebook", group_size=64),
    "int8-row": PackedLayout(bits=8, zero=128),
    "fp8-row": PackedLayout(bits=8, values="float8_e4m3fn"),
    "fp8-block": PackedLayout(bits=8, values="float8_e4m3fn", group_size=128),
    "fp8-e5m2": PackedLayout(bits=8, values="float8_e5m2", scale_type="bfloat16"),
    "awq": PackedLayout(bits=4, has_zeros=True, group_size=128, **_HALF),
    "awq-row": PackedLayout(bits=4, has_zeros=True, **_HALF),
    "gptq-8": PackedLayout(bits=8, has_zeros=True, group_size=32, **_HALF),
    "gptq-desc-act": PackedLayout(bits=4, has_zeros=True, indexed_groups=5, **_HALF),
    "int4": PackedLayout(bits=4, zero=8, group_size=64, scale_type="bfloat16"),
    "mxfp4": PackedLayout(bits=4, values="codebook", group_size=32, scale_type="float8_e8m0fnu"),
    "nvfp4": _NVFP4,
    "nvfp4-divided": replace(_NVFP4, super_divides=True),
    "q4_0": PackedLayout(bits=4, zero=8, group_size=32, **_HALF),
    "q4_1": PackedLayout(bits=4, group_size=32, has_minimums=True, **_HALF),
    "q5_0": PackedLayout(bits=5, zero=16, group_size=32, **_HALF),
    "q5_1": PackedLayout(bits=5, group_size=32, has_minimums=True, **_HALF),
    "q8_0": PackedLayout(bits=8, zero=128, group_size=32, **_HALF),
    # A K-quant subtracts its minimums, so its `super_minimums` are -dmin.
    "q2_k": PackedLayout(bits=2, group_size=16, has_minimums=True, **_K | {"scale_type": "uint4"}),
    "q3_k": PackedLayout(bits=3, zero=4, group_size=16, **_K),
    "q4_k": PackedLayout(bits=4, group_size=32, has_minimums=True, **_K),
    "q5_k": PackedLayout(bits=5, group_size=32, has_minimums=True, **_K),
    "q6_k": PackedLayout(bits=6, zero=32, group_size=16, **_K),
}
# Matrices of several parts. None is unquantised.
MIXTURES = {
    "q4_k+q6_k": ("q4_k", "q4_k", "q6_k"),
    "awq+floats": ("awq", None, "awq"),
    "three-orders": ("gptq-desc-act",) * 3,
}
VARIANTS = [*LAYOUTS, *MIXTURES]


def random_weight(variant, rows, inputs):
    """Any shape will do. Products with unit normal inputs are of the order of 1."""
    if variant is None:
        return torch.randn(rows, inputs) * inputs**-0.5
    if variant in MIXTURES:
        heights = (rows - 2 * (rows // 4), rows // 4, rows // 4)
        pieces = zip(MIXTURES[variant], heights, strict=True)
        return stack([random_weight(name, height, inputs) for name, height in pieces])
    return random_packed(LAYOUTS[variant], rows, inputs)


def random_packed(layout, rows, inputs):
    codes = torch.randint(1 << layout.bits, (rows, inputs), dtype=torch.uint8)
    if layout.values.startswith("float8"):
        codes[~codes.view(getattr(torch, layout.values)).float().isfinite()] = 0
    tensors = {
        name: _random_tensor(layout, name, getattr(torch, kind), shape)
        for name, (kind, shape) in layout.tensors(rows, inputs).items()
        if not name.endswith("codes")
    }
    weight = Packed.from_codes(layout, codes, **tensors)
    size = (weight.unpack().square().mean() * inputs).sqrt().nan_to_num(1).clamp(min=1e-3)
    level = "super_" if layout.super_type else ""
    factor = size if layout.super_divides else 1 / size
    outermost = tensors.keys() & {f"{level}scales", f"{level}minimums"}
    return replace(
        weight, **{n: (tensors[n].float() * factor).to(tensors[n].dtype) for n in outermost}
    )


def _random_tensor(layout, name, dtype, shape):
    if name == "codebook":
        if layout.scale_type.startswith("float8"):
            return torch.tensor(E2M1)
        spread = torch.linspace(-1, 1, *shape)[torch.randperm(*shape)]
        return spread * (1 - torch.rand(shape) / 10)
    if name == "group_index":
        return (torch.randperm(*shape) % layout.indexed_groups).int()
    if name == "zeros":
        return torch.randint(1 << layout.bits, shape, dtype=dtype)
    if dtype == torch.uint8:
        return torch.randint(256, shape, dtype=dtype)
    if dtype == torch.int8:
        low, high = (0, 64) if layout.has_minimums else (-128, 128)
        return torch.randint(low, high, shape, dtype=dtype)
    factors = torch.rand(shape) * 1.5 + 0.5
    return (factors * -(1 << layout.bits - 1) if name.endswith("minimums") else factors).to(dtype)
