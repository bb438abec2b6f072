import pytest
import torch

from shardline_shards.backends.mixture import Routes
from tests.shards.backends.layouts import VARIANTS
from tests.shards.backends.mixture_cases import (
    ROUTINGS,
    expected_mix,
    mixed,
    random_experts,
    random_rows,
    routed,
)
from tests.shards.models.harness import BACKENDS, make_backend


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", [None, *VARIANTS])
def test_experts_in_every_layout(backend, variant):
    case = random_experts(variant), *random_rows(70)
    found = mixed(make_backend(backend), *case)
    torch.testing.assert_close(found, expected_mix(*case), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", [None, "mxfp4", "q4_k+q6_k"])
def test_a_row_has_the_same_bits_alone(variant):
    backend, weights = make_backend("cpu", torch.bfloat16), random_experts(variant)
    x, routes = random_rows(70)
    together = mixed(backend, weights, x, routes)
    for row in (0, 33, 69):
        own = Routes(*(each[[row]] for each in routes))
        assert torch.equal(mixed(backend, weights, x[[row]], own)[0], together[row])


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_agrees_with_the_reference(routing):
    found, of_nan = routed(make_backend("cpu"), routing)
    torch.testing.assert_close(found, routed(make_backend(), routing)[0])
    assert len(set(of_nan) & set(range(routing.count))) == routing.chosen
