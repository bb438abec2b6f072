"""Experts in any layout, and what plain torch makes of their unpacked weights."""

import torch

from shardline_checkpoint.routing import Routing
from shardline_shards.backends.mixture import Experts, Router, Routes
from tests.shards.backends.layouts import random_weight

WIDTH, HIDDEN, EXPERTS = 256, 64, 3
ROUTINGS = {
    "softmax": Routing(count=6, chosen=2, renormalize=False),
    "sigmoid": Routing(count=7, chosen=3, renormalize=True, sigmoid=True, scale=2.5),
    "grouped": Routing(
        count=12, chosen=3, renormalize=True, sigmoid=True, groups=3, chosen_groups=2
    ),
}


def random_experts(variant):
    """Each expert's two matrices."""
    torch.manual_seed(0)
    return [
        (random_weight(variant, 2 * HIDDEN, WIDTH), random_weight(variant, WIDTH, HIDDEN))
        for _ in range(EXPERTS)
    ]


def random_rows(count):
    """Expert 0 is in every row. The last row also names one that does not exist."""
    others = torch.randint(1, EXPERTS, (count,))
    experts = torch.stack([torch.zeros_like(others), others], 1).int()
    experts[-1, 1] = EXPERTS
    return torch.randn(count, WIDTH) / 2, Routes(experts, torch.rand(count, 2))


def mixed(backend, weights, x, routes):
    ups = [backend.matrix(up, gated=True) for up, _ in weights]
    downs = [backend.matrix(down) for _, down in weights]
    experts = backend.experts(Experts(ups, downs, "silu"))
    routes = Routes(*(each.to(backend.device) for each in routes))
    return backend.mix(x.to(backend.device, backend.activation_dtype), experts, routes).cpu()


def expected_mix(weights, x, routes):
    total = torch.zeros_like(x)
    for number, pair in enumerate(weights):
        up, down = (each if isinstance(each, torch.Tensor) else each.unpack() for each in pair)
        gate, value = (x @ up.T).chunk(2, 1)
        share = (routes.weights * (routes.experts == number)).sum(1, keepdim=True)
        total += share * ((torch.nn.functional.silu(gate) * value) @ down.T)
    return total


def routed(backend, routing):
    """The routes of some rows, and those of a last row of NaN."""
    torch.manual_seed(0)
    x, weight = torch.randn(9, WIDTH), random_weight(None, routing.count, WIDTH)
    x[-1] = torch.nan
    correction = (torch.rand(routing.count) / 4).to(backend.device) if routing.sigmoid else None
    router = Router(backend.matrix(weight), routing, correction)
    experts, weights = backend.route(x.to(backend.device, backend.activation_dtype), router)
    return (experts[:-1].cpu(), weights[:-1].cpu()), experts[-1].tolist()
