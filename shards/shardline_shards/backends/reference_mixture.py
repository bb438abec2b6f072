"""A mixture of experts in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_shards.backends.mixture import Experts, Router, Routes


def route(logits: Tensor, router: Router) -> Routes:
    routing = router.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    keys = scores if routing.has_groups else logits  # which keep an order that scores may lose
    if router.correction is not None:
        keys = scores + router.correction
    if routing.has_groups:
        grouped = keys.unflatten(1, (routing.groups, -1))
        left_out = _ranked(grouped.topk(2).values.sum(-1))[:, routing.chosen_groups :]
        excluded = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, left_out, True)
        keys = grouped.masked_fill(excluded.unsqueeze(2), -torch.inf).flatten(1)
    chosen = _ranked(keys)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * routing.scale
    if router.scales is not None:
        weights = weights * router.scales[chosen]
    return Routes(chosen.int().contiguous(), weights)


def mix(linear: Callable[..., Tensor], x: Tensor, experts: Experts, routes: Routes) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for number, (up, down) in enumerate(zip(experts.ups, experts.downs, strict=True)):
        chosen = routes.experts == number
        used = chosen.any(1)
        # To pick rows is to wait for the device, so an accelerator runs each expert on them all.
        rows = used.nonzero()[:, 0] if x.is_cpu else torch.arange(len(x), device=x.device)
        if not len(rows):
            continue
        weights = routes.weights.where(chosen, 0).sum(1, keepdim=True)[rows]
        before, after = (weights, 1.0) if experts.scales_inputs else (1.0, weights)
        hidden = linear((x[rows] * before).to(x.dtype), up, experts.activation)
        term = linear(hidden, down).float() * after
        total.index_add_(0, rows, term.where(used[rows].unsqueeze(1), 0))
    return total.to(x.dtype)


def add_gated(x: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    return (x + y.float() * (1.0 if gate is None else gate.float().sigmoid())).to(x.dtype)


def _ranked(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
