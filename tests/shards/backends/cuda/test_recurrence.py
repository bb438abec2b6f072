import pytest
import torch

from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.backends.samples import random_recurrence
from tests.shards.backends.cuda.comparison import CPU, assert_close, moved, precisions
from tests.shards.backends.recurrences import (
    SHAPES,
    STEPS,
    poisoned_pools,
    random_gated_norm,
    state_batch,
)

# The interpreter runs each program's tokens one by one, so these have few heads.
NARROW = SHAPES | {"Qwen3.5": (True, 1, 1, 128, 64, 4), "Mamba-2": (False, 2, 2, 32, 64, 4)}


@precisions(torch.float16)
@pytest.mark.parametrize("shape", NARROW)
def test_recur(device, dtype, shape):
    torch.manual_seed(0)
    layer = random_recurrence(*(NARROW if device == CPU else SHAPES)[shape])
    pools, expected_pools = poisoned_pools(layer, 8, device), poisoned_pools(layer, 8)
    for batch in map(state_batch, STEPS):
        x = torch.randn(len(batch.positions), layer.inputs).to(dtype)
        found = CudaBackend(device, dtype).recur(
            x.to(device), pools, batch.map(lambda t: t.to(device)), 0, moved(layer, device)
        )
        assert_close(found, ReferenceBackend(CPU, dtype).recur(x, expected_pools, batch, 0, layer))
    for pair in zip(pools, expected_pools, strict=True):
        assert_close(*pair)


@precisions(torch.float32, torch.float16)
@pytest.mark.parametrize(("group_size", "gate_first"), [(20, False), (30, True), (100, True)])
def test_gated_norm(device, dtype, group_size, gate_first):
    torch.manual_seed(0)
    shared = group_size > 60
    norm = random_gated_norm(60, group_size, gate_first, group=int(shared), groups=3)
    arguments = torch.randn(3, 60) * 300, torch.randn(3, 71).to(dtype), norm
    results = []
    for backend in (CudaBackend(device, dtype), ReferenceBackend(CPU, dtype)):
        own = [moved(each, backend.device) for each in arguments]
        squares = backend.group_squares(*own) if shared else None
        results.append(backend.gated_norm(*own, 2 * squares if shared else None))
    assert_close(*results)
