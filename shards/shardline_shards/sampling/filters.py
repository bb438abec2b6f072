"""top_k, top_p, min_p and typical_p. Each zeroes the weights of the tokens that it drops.

A token that ties with the last one kept is kept too, so no result depends on the tokens'
order. Weights are proportional to probabilities, and are not normalised again in between.
"""

import torch
from torch import Tensor

from shardline_shards.backends.reductions import Reductions
from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.sampling.subset import Subset


def filtered(
    hardware: Hardware, reductions: Reductions, logits: Tensor, scores: Tensor, records: Array
) -> Tensor:
    """The weights to draw from. `scores` are the logits after the temperature."""
    weights = reductions.softmax(scores)
    if rows := Subset(hardware, records["top_k"] > 0):
        own = rows.take(logits)  # a high temperature can round different logits to one weight
        best = hardware.largest(own, int(records["top_k"].max()))
        floors = best.gather(1, rows.column(records["top_k"] - 1))
        weights = rows.put(weights, _keep(rows.take(weights), own, floors))
    if rows := Subset(hardware, records["top_p"] < 1):
        own = rows.take(weights)
        floors = reductions.threshold(own, own, rows.column(records["top_p"]))
        weights = rows.put(weights, _keep(own, own, floors))
    if rows := Subset(hardware, records["min_p"] > 0):
        own = rows.take(weights)
        floors = own.amax(-1, keepdim=True) * rows.column(records["min_p"])
        weights = rows.put(weights, _keep(own, own, floors))
    if rows := Subset(hardware, records["typical_p"] < 1):
        shares = rows.column(records["typical_p"])
        weights = rows.put(
            weights, _typical(reductions, rows.take(weights), rows.take(scores), shares)
        )
    return weights


def surviving(scores: Tensor, weights: Tensor) -> Tensor:
    """The scores, with -inf for the tokens that cannot be drawn."""
    # 1 - 1/1 is 0 and 1 - 1/0 is -inf. On CPU this is several times as fast as masked_fill.
    return weights.sign().reciprocal_().neg_().add_(1).add_(scores)


def _keep(weights: Tensor, merits: Tensor, floors: Tensor) -> Tensor:
    # A comparison into floats is vectorised on CPU; one into booleans, and masked_fill, are not.
    return weights.mul_(torch.ge(merits, floors, out=torch.empty_like(weights)))


def _typical(reductions: Reductions, weights: Tensor, scores: Tensor, shares: Tensor) -> Tensor:
    """Keep the tokens whose surprise is nearest the entropy, until they hold each row's share."""
    surprises = -reductions.log_softmax(surviving(scores, weights))
    weighted = reductions.total((weights * surprises).nan_to_num_(0.0))
    nearness = (surprises - (weighted / reductions.total(weights))[:, None]).abs_().neg_()
    return _keep(weights, nearness, reductions.threshold(nearness, weights, shares))
