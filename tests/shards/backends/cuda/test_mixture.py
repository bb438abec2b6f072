import pytest
import torch

from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.mixture import Routes
from shardline_shards.backends.reference import ReferenceBackend
from tests.shards.backends.cuda.comparison import CPU, assert_close, precisions
from tests.shards.backends.layouts import VARIANTS
from tests.shards.backends.mixture_cases import (
    ROUTINGS,
    expected_mix,
    mixed,
    random_experts,
    random_rows,
    routed,
)

# Between them, these use every tensor that a layout can have. `make parity` runs the others.
QUICK = [None, "gptq-desc-act", "nvfp4-divided", "q5_k", "nf4", "awq+floats"]
LAYOUTS = [*QUICK, *(pytest.param(v, marks=pytest.mark.long) for v in VARIANTS if v not in QUICK)]


@precisions(torch.float16)
@pytest.mark.parametrize("variant", LAYOUTS)
def test_experts_in_every_layout(device, dtype, variant):
    case = random_experts(variant), *random_rows(5)
    assert_close(mixed(CudaBackend(device, dtype), *case), expected_mix(*case).to(dtype))


@precisions(torch.float16)
def test_a_row_has_the_same_bits_beside_several_tiles_of_others(device, dtype):
    backend, weights = CudaBackend(device, dtype), random_experts(None)
    x, routes = random_rows(70)
    together = mixed(backend, weights, x, routes)
    assert_close(together, expected_mix(weights, x, routes).to(dtype))
    own = Routes(*(each[[68]] for each in routes))
    assert torch.equal(mixed(backend, weights, x[[68]], own)[0], together[68])


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_agrees_with_the_reference(device, routing):
    found, of_nan = routed(CudaBackend(device, torch.float32), routing)
    torch.testing.assert_close(found, routed(ReferenceBackend(CPU, torch.float32), routing)[0])
    assert len(set(of_nan) & set(range(routing.count))) == routing.chosen
