"""Matrix products: cuBLAS through torch, or bitsandbytes' kernels for packed layouts."""

import torch
from torch import Tensor

from shardline_shards.backends.packed import EightBit, FourBit, Weight

_TINY = torch.finfo(torch.float32).tiny


def product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. The bias has the type of `x`."""
    if isinstance(weight, Tensor):
        return torch.nn.functional.linear(x, weight, bias)

    # An optional dependency. Importing it registers its operators.
    from bitsandbytes import functional, matmul_4bit  # type: ignore[attr-defined]

    if isinstance(weight, FourBit):
        state = functional.QuantState(
            absmax=weight.scales.view(-1),
            shape=weight.shape,
            blocksize=weight.group_size,
            quant_type=weight.kind,
            dtype=x.dtype,
        )
        y: Tensor = matmul_4bit(x, weight.codes, state, bias=bias)
        return y
    assert isinstance(weight, EightBit)
    if x.dtype == torch.float16:
        return _int8_product(x, weight, bias)
    # The kernels take and give float16 alone, so each row is scaled into its range and back.
    peaks = x.abs().amax(1, keepdim=True).float().clamp_(min=_TINY)
    y = _int8_product((x / peaks).half(), weight, None) * peaks
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _int8_product(x: Tensor, weight: EightBit, bias: Tensor | None) -> Tensor:
    """The activations are quantised too, row by row. No outlier columns are split off: finding
    them would wait for the device, and would make a row depend on its neighbours."""
    from bitsandbytes import functional

    codes, scales, _ = functional.int8_vectorwise_quant(x)
    y: Tensor = torch.ops.bitsandbytes.int8_scaled_mm(
        codes, weight.codes, scales, weight.scales, bias=bias, dtype=torch.float16
    )
    return y
