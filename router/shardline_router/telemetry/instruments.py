"""Counters, gauges and histograms under exactly the names that they are given.

prometheus-client writes the text. Its own instruments do not serve: they add `_total` to a
counter, write a bound of 1 as "1.0", and search their buckets one by one under a lock.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import Metric

Labels = Mapping[str, str]
Sample = tuple[str, Labels, float]  # suffix, labels, value


class Instrument(ABC):
    """One series, or one histogram's worth. Those of one name make a family."""

    kind: str

    @abstractmethod
    def samples(self) -> Iterator[Sample]: ...

    @abstractmethod
    def version(self) -> object:
        """Changes whenever `samples` does."""


class Reading(Instrument):
    """A value that is kept elsewhere, and read at the moment of the scrape."""

    def __init__(self, kind: str, read: Callable[[], float]) -> None:
        self.kind = kind
        self._read = read

    def samples(self) -> Iterator[Sample]:
        yield "", {}, self._read()

    def version(self) -> float:
        return self._read()


class Counter(Reading):
    def __init__(self) -> None:
        super().__init__("counter", lambda: self.value)
        self.value = 0.0


class Histogram(Instrument):
    kind = "histogram"

    def __init__(self, bounds: Iterable[float]) -> None:
        self.reset(bounds)

    def reset(self, bounds: Iterable[float]) -> None:
        self._bounds = tuple(bounds)
        self._counts = [0] * (len(self._bounds) + 1)
        self._count = 0
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._count += times
        self._sum += value * times

    def samples(self) -> Iterator[Sample]:
        edges = [repr(bound).removesuffix(".0") for bound in self._bounds] + ["+Inf"]
        for edge, count in zip(edges, accumulate(self._counts), strict=True):
            yield "_bucket", {"le": edge}, count
        yield "_sum", {}, self._sum
        yield "_count", {}, self._count

    def version(self) -> object:
        return self._count, self._bounds


class Family:
    """The series of one name. Its text is made anew only when one of them has changed."""

    def __init__(self, name: str, meaning: str) -> None:
        self.name = name
        self.meaning = meaning
        self.members: list[tuple[Labels, Instrument]] = []
        self._versions: list[object] = []
        self._text = b""

    @property
    def kind(self) -> str:
        return self.members[0][1].kind

    def collect(self) -> Iterator[Metric]:
        metric = Metric(self.name, self.meaning, "unknown")
        for labels, instrument in self.members:
            for suffix, own_labels, value in instrument.samples():
                metric.add_sample(self.name + suffix, {**labels, **own_labels}, value)
        yield metric

    def render(self) -> bytes:
        versions = [instrument.version() for _, instrument in self.members]
        if versions != self._versions:
            self._versions = versions
            self._text = generate_latest(self).replace(b" untyped\n", f" {self.kind}\n".encode(), 1)
        return self._text


class Registry:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}

    def add(self, name: str, meaning: str, labels: Labels, instrument: Instrument) -> None:
        family = self.families.setdefault(name, Family(name, meaning))
        family.members.append((labels, instrument))

    def render(self) -> bytes:
        return b"".join(family.render() for family in self.families.values())
