"""Which of a pipeline's calls its total time was made of."""

from collections.abc import Iterable
from typing import TypeVar

Call = TypeVar("Call")


def critical_path(spans: Iterable[tuple[float, float, Call]]) -> list[Call]:
    """From (began, ended, call): the call that ended last, the last to end before that one began,
    and so on. They never overlap, so their times cannot add up to more than the pipeline's.
    """
    path, limit = [], float("inf")
    for began, ended, call in sorted(spans, key=lambda span: -span[1]):
        if ended <= limit:
            path.append(call)
            limit = began
    return path[::-1]
