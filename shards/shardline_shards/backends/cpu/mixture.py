"""The operations of a mixture of experts (csrc/kernels/routing.cpp and mixture.cpp)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.cpu.activations import describe_activation
from shardline_shards.backends.cpu.panels import checked
from shardline_shards.backends.cpu.replay import new_rows, submit
from shardline_shards.backends.mixture import Experts, Router, Routes


@dataclass(frozen=True)
class BoundExperts:
    handle: _kernels.Experts
    held: Experts  # what the handle points into


def bind(experts: Experts) -> BoundExperts:
    ups, downs = experts.ups, experts.downs
    shapes = {(u.inputs, u.outputs, d.inputs, d.outputs) for u, d in zip(ups, downs, strict=True)}
    if len(shapes) != 1:
        raise ValueError(f"experts must be MLPs of one shape, not of {sorted(shapes)}")
    handle = _kernels.Experts(
        [up.handle for up in ups],
        [down.handle for down in downs],
        describe_activation(experts.activation),
        experts.scales_inputs,
    )
    return BoundExperts(handle, experts)


def route(kernels: _kernels.Kernels, logits: Tensor, router: Router) -> Routes:
    routing = router.routing
    correction, scales = (
        0 if vector is None else checked(vector, routing.count)
        for vector in (router.correction, router.scales)
    )
    settings = _kernels.Routing(
        (routing.count, routing.chosen, routing.groups, routing.chosen_groups),
        routing.renormalize,
        routing.sigmoid,
        routing.scale,
        correction,
        scales,
    )
    rows = logits.shape[0]
    routes = Routes(new_rows(logits, routing.chosen, torch.int32), new_rows(logits, routing.chosen))
    source = checked(logits, rows, routing.count)
    submit(kernels.route(settings, source, _describe(routes, rows)), logits, router)
    return routes


def mix(kernels: _kernels.Kernels, x: Tensor, experts: BoundExperts, routes: Routes) -> Tensor:
    (rows, chosen), up, down = routes.experts.shape, experts.held.ups[0], experts.held.downs[0]
    which = experts.handle, _describe(routes, x.shape[0])
    inner = new_rows(x, chosen * up.outputs)
    submit(kernels.experts_up(*which, checked(x, rows, up.inputs), inner.data_ptr()), x, experts)
    if gather := experts.held.gather:
        inner = gather(inner, chosen)
    source, out = checked(inner, rows, chosen * down.inputs), new_rows(x, down.outputs)
    submit(kernels.experts_down(*which, source, out.data_ptr()), x, experts)
    return out


def add_gated(kernels: _kernels.Kernels, x: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    rows, width = x.shape
    gates = 0 if gate is None else checked(gate, rows, 1)
    submit(kernels.add_gated(width, checked(x, rows, width), checked(y, rows, width), gates), x, ())
    return x


def _describe(routes: Routes, rows: int) -> _kernels.Routes:
    chosen = routes.experts.shape[1]
    experts = checked(routes.experts, rows, chosen, dtype=torch.int32)
    return _kernels.Routes(chosen, experts, checked(routes.weights, rows, chosen))
