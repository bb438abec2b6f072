"""top_k, top_p, min_p and typical_p. Each zeroes the weights of the tokens that it drops.

A token that ties with the last one kept is kept too, so no result depends on how a sort breaks
ties. Weights are proportional to probabilities, and are not normalised again in between.
"""

import torch
from torch import Tensor

from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.sampling.groups import total
from shardline_shards.sampling.subset import Subset


def filtered(hardware: Hardware, logits: Tensor, scores: Tensor, records: Array) -> Tensor:
    """The weights to draw from. `scores` are the logits after the temperature."""
    weights = hardware.sums.softmax(scores)
    if rows := Subset(hardware, records["top_k"] > 0):
        own = rows.take(logits)  # a high temperature can round different logits to one weight
        best = hardware.largest(own, int(records["top_k"].max()))
        floors = best.gather(1, rows.column(records["top_k"] - 1))
        weights = rows.put(weights, _keep(rows.take(weights), own, floors))
    if rows := Subset(hardware, records["top_p"] < 1):
        own = rows.take(weights)
        floors = _nucleus_floors(hardware, own, rows.column(records["top_p"]))
        weights = rows.put(weights, _keep(own, own, floors))
    if rows := Subset(hardware, records["min_p"] > 0):
        own = rows.take(weights)
        floors = own.amax(-1, keepdim=True) * rows.column(records["min_p"])
        weights = rows.put(weights, _keep(own, own, floors))
    if rows := Subset(hardware, records["typical_p"] < 1):
        shares = rows.column(records["typical_p"])
        weights = rows.put(
            weights, _typical(hardware, rows.take(weights), rows.take(scores), shares)
        )
    return weights


def surviving(scores: Tensor, weights: Tensor) -> Tensor:
    """The scores, with -inf for the tokens that cannot be drawn."""
    # 1 - 1/1 is 0 and 1 - 1/0 is -inf. On CPU this is several times as fast as masked_fill.
    return weights.sign().reciprocal_().neg_().add_(1).add_(scores)


def _keep(weights: Tensor, merits: Tensor, floors: Tensor) -> Tensor:
    # A comparison into floats is vectorised on CPU; one into booleans, and masked_fill, are not.
    return weights.mul_(torch.ge(merits, floors, out=torch.empty_like(weights)))


def _nucleus_floors(hardware: Hardware, weights: Tensor, shares: Tensor) -> Tensor:
    """The least weight among the fewest tokens that hold each row's share."""
    whole = total(hardware.sums, weights)
    # The tokens below this bound add up to under half of what is dropped, and need no sorting.
    bounds = whole * (1 - shares) * (0.5 / weights.shape[-1])
    best = hardware.largest(weights, hardware.most_at_least(weights, bounds))
    floors = best.gather(1, _reaching(hardware, best, whole * shares))
    # How far past its bound a row is sorted depends on its neighbours, so that must not count.
    return torch.maximum(floors, bounds)


def _typical(hardware: Hardware, weights: Tensor, scores: Tensor, shares: Tensor) -> Tensor:
    """Keep the tokens whose surprise is nearest the entropy, until they hold each row's share."""
    surprises = -hardware.sums.log_softmax(surviving(scores, weights))
    whole = total(hardware.sums, weights)
    entropies = total(hardware.sums, (weights * surprises).nan_to_num_(0.0)) / whole
    distances = (surprises - entropies).abs_()
    # Floats that are not negative sort as their bits do, so one integer sorts a pair of them.
    pairs = torch.stack([weights, distances], -1).view(torch.int64).squeeze(-1)
    nearest = (-hardware.largest(-pairs, pairs.shape[-1])).contiguous().view(torch.float32)
    ceilings = nearest[:, 1::2].gather(1, _reaching(hardware, nearest[:, ::2], whole * shares))
    return _keep(weights, -distances, -ceilings)


def _reaching(hardware: Hardware, weights: Tensor, goals: Tensor) -> Tensor:
    """[rows, 1]: where the running sum first reaches the goal, or else the last index."""
    places = torch.searchsorted(hardware.sums.running(weights), goals)
    return places.clamp_(max=weights.shape[-1] - 1)
