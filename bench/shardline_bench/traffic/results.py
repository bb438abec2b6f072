"""A sweep's figures as a table, JSON and CSV."""

import csv
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shardline_bench.traffic.figures import Figures, Goal
from shardline_bench.traffic.sample import printable

FORMAT_VERSION = 1  # of the JSON; adding a key does not change it
_LATE_MS = 10  # the tool sent this much behind its plan, at the 99th percentile


@dataclass
class Results:
    kind: str  # of the loads: concurrency or rate
    goals: list[Goal]
    settings: dict[str, object]
    levels: list[Figures] = field(default_factory=list)

    @property
    def best(self) -> Figures | None:
        met = (level for level in self.levels if self.goals and level.meets(self.goals))
        return max(met, key=lambda level: level.load, default=None)

    def records(self) -> Iterator[dict[str, object]]:
        for level in self.levels:
            met = level.meets(self.goals) if self.goals else None
            yield asdict(level) | {"meets_goals": met, "highest_meeting_goals": level is self.best}


def write_json(results: Results, path: Path) -> None:
    document = {
        "format_version": FORMAT_VERSION,
        "settings": results.settings,
        "load_kind": results.kind,
        "goals": list(map(str, results.goals)),
        "highest_load_meeting_goals": results.best and results.best.load,
        "levels": list(results.records()),
    }
    path.write_text(json.dumps(document, indent=2, default=str) + "\n", encoding="utf-8")


def write_csv(results: Results, path: Path) -> None:
    """A row for each level. A server's words stand only inside headings, after one of ours."""
    rows = []
    for record, level in zip(results.records(), results.levels, strict=True):
        record |= {"errors": sum(level.errors.values())}
        rows.append({results.kind: record.pop("load"), **dict(_flattened(record, ""))})
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def _flattened(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, round(value, 4) if isinstance(value, float) else value


def describe(results: Results) -> str:
    parts = [_aligned(_client_rows(results)), "Latencies are in ms, as p50 / p90 / p99."]
    if any(level.server_ms for level in results.levels):
        parts += ["", "In the server, mean ms for a request:", _aligned(_server_rows(results))]
    if results.goals:
        goals, best = ", ".join(map(str, results.goals)), results.best
        verdict = f"No {results.kind} met {goals}."
        if best:
            verdict = f"The highest {results.kind} that met {goals} is {best.load:g}, marked *."
        parts += ["", verdict]
    return "\n".join(parts)


def _client_rows(results: Results) -> Iterator[list[str]]:
    levels = results.levels
    shown = ("latency", "first_token", "per_token")
    names = [name for name in shown if any(name in level.latency_ms for level in levels)]
    yield [results.kind, "requests", "requests/s", "tokens/s", *names, ""]
    for level in levels:
        spreads = (level.latency_ms.get(name, {}) for name in names)
        yield [
            f"{'* ' * (level is results.best)}{level.load:g}",
            str(level.requests),
            f"{level.requests_per_second:.2f}",
            _number(level.tokens_per_second),
            *(" / ".join(_number(each.get(p)) for p in ("p50", "p90", "p99")) for each in spreads),
            ", ".join(_remarks(level)),
        ]


def _remarks(level: Figures) -> Iterator[str]:
    yield from (f"{count} x {kind}" for kind, count in level.errors.items())
    if not level.kept_up:
        yield "fell behind"
    elif level.stable is False:
        yield "unstable"
    if level.cached_tokens and level.prompt_tokens:
        yield f"{level.cached_tokens / level.prompt_tokens:.0%} cached"
    if level.send_lag_ms["p99"] > _LATE_MS:
        yield f"sent up to {level.send_lag_ms['max']:.0f} ms late"


def _server_rows(results: Results) -> Iterator[list[str]]:
    fullest_first = sorted((level.server_ms for level in results.levels), key=len, reverse=True)
    stages = dict.fromkeys(stage for each in fullest_first for stage in each)
    yield [results.kind, *(f"{level.load:g}" for level in results.levels), ""]
    for stage in sorted(stages, key=lambda stage: stage == "total"):
        means = (level.server_ms.get(stage, {}).get("mean") for level in results.levels)
        yield [printable(stage), *map(_number, means), ""]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 1 else 2}f}"


def _aligned(rows: Iterator[list[str]]) -> str:
    """To the right, but for the last column."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("   ".join(map(str.rjust, row, [*widths[:-1], 0])) for row in table)
    return "\n".join(line.rstrip() for line in lines)
