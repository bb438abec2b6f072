"""Counters, gauges and histograms under exactly the names that they are given.

prometheus-client does not serve, even through a collector: it adds `_total` to the type line of a
counter, which TGI's names lack, and is too slow for a gateway that asks every 50 ms.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, chain

Labels = Mapping[str, str]
Lines = list[tuple[str, Labels]]  # the suffix and the labels of each of an instrument's values

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Reading:
    """A value that is kept elsewhere, and read at the moment of the scrape."""

    def __init__(
        self, kind: str, read: Callable[[], float], labels: Callable[[], Labels] = dict
    ) -> None:
        self.kind = kind
        self._read = read
        self._labels = labels

    def lines(self) -> Lines:
        return [("", self._labels())]

    def values(self) -> Iterable[float]:
        return (float(self._read()),)


class Counter(Reading):
    def __init__(self) -> None:
        super().__init__("counter", lambda: self.value)
        self.value = 0.0


class Histogram:
    kind = "histogram"

    def __init__(self, bounds: Iterable[float]) -> None:
        self.reset(bounds)

    def reset(self, bounds: Iterable[float]) -> None:
        self._bounds = tuple(bounds)
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0
        edges = [repr(bound).removesuffix(".0") for bound in self._bounds] + ["+Inf"]
        self._lines: Lines = [("_bucket", {"le": edge}) for edge in edges]
        self._lines += [("_sum", {}), ("_count", {})]

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def lines(self) -> Lines:
        return self._lines

    def values(self) -> Iterable[float]:
        counts = list(accumulate(self._counts))
        return [*counts, self._sum, counts[-1]]


class Table:
    """Readings whose labels are known only at the moment of the scrape."""

    def __init__(self, kind: str, read: Callable[[], Iterable[tuple[Labels, float]]]) -> None:
        self.kind = kind
        self._read = read

    def lines(self) -> Lines:
        return [("", labels) for labels, _ in self._read()]

    def values(self) -> Iterable[float]:
        return (float(value) for _, value in self._read())


Instrument = Reading | Histogram | Table


class Family:
    """The series of one name."""

    def __init__(self, name: str, meaning: str) -> None:
        self.name = name
        self.meaning = meaning
        self.members: list[tuple[Labels, Instrument]] = []
        self._lines: object = None  # what the template was made from
        self._template = b""

    def render(self) -> bytes:
        lines = [instrument.lines() for _, instrument in self.members]
        if lines != self._lines:
            self._lines, self._template = lines, self._lay_out().encode()
        values = chain.from_iterable(instrument.values() for _, instrument in self.members)
        return self._template % tuple(values)

    def _lay_out(self) -> str:
        """Prometheus' text format, with a `%a` for each value."""
        kind = self.members[0][1].kind
        heading = f"# HELP {self.name} {self.meaning}\n# TYPE {self.name} {kind}\n"
        series = (
            _series(self.name + suffix, {**labels, **own_labels})
            for labels, instrument in self.members
            for suffix, own_labels in instrument.lines()
        )
        lines = (f"{each.replace('%', '%%')} %a\n" for each in series)
        return heading.replace("%", "%%") + "".join(lines)


def _series(name: str, labels: Labels) -> str:
    pairs = ",".join(f'{key}="{labels[key].translate(_ESCAPES)}"' for key in sorted(labels))
    return f"{name}{{{pairs}}}" if pairs else name


class MetricRegistry:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}

    def add(self, name: str, meaning: str, labels: Labels, instrument: Instrument) -> None:
        family = self.families.setdefault(name, Family(name, meaning))
        family.members.append((labels, instrument))

    def render(self) -> bytes:
        return b"".join(family.render() for family in self.families.values())
