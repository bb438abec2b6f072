import random
from dataclasses import replace

import pytest
import torch

from shardline_shards.backends.cpu.backend import CpuBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.backends.samples import random_recurrence
from tests.shards.backends.cpu.cases import INSTRUCTION_SETS, SAME_BITS
from tests.shards.backends.recurrences import (
    SHAPES,
    STEPS,
    poisoned_pools,
    random_gated_norm,
    run_to,
    state_batch,
)

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def through_steps(backend, layer):
    generator, pools = torch.Generator().manual_seed(1), poisoned_pools(layer, 8)
    norm = random_gated_norm(layer.width, layer.value_size, not layer.delta_rule)
    norm.weight.uniform_(generator=generator)
    results = []
    for batch in map(state_batch, STEPS):
        x = torch.randn(len(batch.positions), layer.inputs, generator=generator)
        y = backend.recur(x, pools, batch, 0, layer)
        results += [y, backend.gated_norm(y, x, norm)]
    return torch.cat(results)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_build_agrees_with_the_reference_and_has_the_same_bits(shape):
    layer = random_recurrence(*SHAPES[shape])
    expected = through_steps(REFERENCE, layer)
    found = {
        name: through_steps(CpuBackend(torch.float32, 1 + i % 2, name), layer)
        for i, name in enumerate(INSTRUCTION_SETS)
    }
    for name, result in found.items():
        torch.testing.assert_close(result, expected, atol=2e-5, rtol=2e-5)
        assert name not in SAME_BITS or torch.equal(result, found[SAME_BITS[0]])


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_and_neighbours_change_no_bit(shape):
    layer, backend = random_recurrence(*SHAPES[shape]), CpuBackend(torch.float32, 2)
    x, pools, rng = torch.randn(50, layer.inputs), poisoned_pools(layer, 3), random.Random(0)
    whole = backend.recur(x.clone(), pools, state_batch([(-1, run_to(0, 50))]), 0, layer)
    for cuts in [range(1, 50), *(sorted(rng.sample(range(1, 50), 6)) for _ in range(3))]:
        parts = []
        for chunk in x.tensor_split(list(cuts)):
            other = torch.randn(rng.randint(1, 4), layer.inputs)
            batch = state_batch(
                [(-1, run_to(2, len(other))), (1 if parts else -1, run_to(1, len(chunk)))]
            )
            parts.append(
                backend.recur(torch.cat([other, chunk]), pools, batch, 0, layer)[len(other) :]
            )
        assert torch.equal(torch.cat(parts), whole)
        assert all(torch.equal(pool[0], pool[1]) for pool in pools)


@pytest.mark.parametrize("step", [-100.0, -12.0, -3.0, 0.0, 3.0, 25.0, 200.0])
def test_a_step_keeps_its_digits_at_any_size(step):
    layer = random_recurrence(False, 1, 1, 1, 1, 2)
    layer = replace(layer, step_bias=torch.tensor([step]), skip=torch.zeros(1))
    x, batch = torch.tensor([[1.0, 1, 1, 1, 0]]), state_batch([(-1, [0])])
    found, expected = (
        backend.recur(x.clone(), poisoned_pools(layer, 1), batch, 0, layer)
        for backend in (CpuBackend(torch.float32, 1), REFERENCE)
    )
    torch.testing.assert_close(found, expected, atol=1e-30, rtol=3e-6)


@pytest.mark.parametrize("backend", [REFERENCE, CpuBackend(torch.float32, 1)], ids=["torch", "cpu"])
def test_ranks_that_share_a_group_normalise_as_one(backend):
    y, gates, whole = torch.randn(3, 40), torch.randn(3, 40), random_gated_norm(40, 20, True)
    ranks = [
        (
            y[:, span].contiguous(),
            gates[:, span].contiguous(),
            replace(whole, weight=whole.weight[span], group=span.start // 20, groups=2),
        )
        for span in (slice(0, 15), slice(15, 20), slice(20, 40))
    ]
    squares = sum(backend.group_squares(*rank) for rank in ranks)
    found = torch.cat([backend.gated_norm(*rank, squares) for rank in ranks], dim=1)
    gated = (y * torch.nn.functional.silu(gates)).view(3, 2, 20)
    expected = torch.nn.functional.rms_norm(gated, [20], eps=1e-5).flatten(1) * whole.weight
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("chunk", "fault"), [((2, [0]), "to read"), ((0, [2]), "to write")])
def test_a_state_outside_the_cache_is_refused(chunk, fault):
    layer, backend = random_recurrence(*SHAPES["odd delta"]), CpuBackend(torch.float32, 1)
    x, pools = torch.randn(1, layer.inputs), poisoned_pools(layer, 2)
    with pytest.raises(ValueError, match=fault):
        backend.recur(x, pools, state_batch([chunk]), 0, layer)
