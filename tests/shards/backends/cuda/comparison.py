from dataclasses import fields, is_dataclass, replace

import pytest
import torch

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def precisions(*dtypes):
    """The interpreter computes bfloat16 wrongly, so that runs on a GPU alone."""
    real = [pytest.param("gpu", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE]
    cases = [("interpreter", dtype) for dtype in dtypes] + real
    return pytest.mark.parametrize(("device", "dtype"), cases, indirect=["device"], ids=str)


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if is_dataclass(value):
        return replace(
            value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)}
        )
    return value


def assert_close(found, expected):
    within = TOLERANCE[expected.dtype]
    torch.testing.assert_close(found.cpu(), expected, atol=within, rtol=within)
