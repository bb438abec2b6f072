import pytest
import torch

from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.worker.self_check import check_adapters
from tests.shards.backends.cuda.comparison import CPU, assert_close, precisions
from tests.shards.backends.lora_cases import CASES, SLOTS, added


@precisions(torch.float32, torch.float16)
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(device, dtype, case):
    expected = added(ReferenceBackend(CPU, dtype), case)
    assert_close(added(CudaBackend(device, dtype), case), expected)


def test_a_row_does_not_depend_on_the_others(device):
    """Not even where their adapter is all NaN."""
    backend, rows = CudaBackend(device, torch.float16), [i for i, s in enumerate(SLOTS) if s != 2]
    together = added(backend, "qkv", spoilt_slot=2)
    assert torch.equal(together[rows[-3:]], added(backend, "qkv", rows=rows[-3:]))
    assert together[rows].isfinite().all()


@precisions(torch.float16)
def test_it_passes_the_self_check(device, dtype):
    assert dict(check_adapters(CudaBackend(device, dtype))) == {"adapters": None}
