import pytest
import torch

from shardline_shards import _kernels
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.worker.self_check import check_adapters
from tests.shards.backends.lora_cases import CASES, SLOTS, added

SETS = _kernels.instruction_sets()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(dtype, case):
    reference = ReferenceBackend(torch.device("cpu"), dtype)
    reference.activation_dtype = torch.float32
    results = {name: added(CpuBackend(dtype, 2, name), case) for name in SETS}
    for name, found in results.items():
        torch.testing.assert_close(found, added(reference, case), atol=2e-5, rtol=2e-5)
        assert name == "portable" or torch.equal(found, results[SETS[0]])


@pytest.mark.parametrize("instruction_set", SETS)
def test_a_row_does_not_depend_on_the_others(instruction_set):
    """Not even where their adapter is all NaN."""
    together = added(CpuBackend(torch.bfloat16, 2, instruction_set), "gated", spoilt_slot=2)
    alone = CpuBackend(torch.bfloat16, 1, instruction_set)
    for row in (row for row, slot in enumerate(SLOTS) if slot != 2):
        assert torch.equal(together[row], added(alone, "gated", rows=[row])[0])


class DropsTheScale(CpuBackend):
    def lora(self, shape):
        lora = super().lora(shape)
        store = lora.store
        lora.store = lambda slot, deltas: store(slot, [d and d._replace(scale=1) for d in deltas])
        return lora


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_self_check_passes_it_and_finds_a_fault(dtype):
    assert dict(check_adapters(CpuBackend(dtype, 1))) == {"adapters": None}
    assert dict(check_adapters(DropsTheScale(dtype, 1)))["adapters"].startswith("is off by")
