"""Cuts a batch into passes of similar rows, since a pass is padded to its longest."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def plan_passes(lengths: Indices, pass_cost: int, most_tokens: int) -> list[Indices]:
    """The rows of each pass, shortest first.

    It minimises the padded tokens plus `pass_cost` tokens for each pass. A pass of several rows
    holds at most `most_tokens`, padding included.
    """
    order = np.argsort(lengths, kind="stable")
    count = len(order)
    places = np.arange(count + 1)
    costs = np.zeros(count + 1, np.int64)  # the least for the first i rows
    starts = [0] * (count + 1)  # where the last of their passes then begins
    for end, longest in enumerate(lengths[order].tolist(), 1):
        first = max(end - max(most_tokens // longest, 1), 0)
        choices = costs[first:end] + (end - places[first:end]) * longest
        best = int(choices.argmin())
        costs[end], starts[end] = choices[best] + pass_cost, first + best
    passes = []
    while count:
        passes.append(order[starts[count] : count])
        count = starts[count]
    return passes[::-1]
