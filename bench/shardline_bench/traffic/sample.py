"""What one request took, as its client saw it."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite


class LoadError(Exception):
    """The measurement cannot be made, or would mean nothing. The message says why."""


@dataclass(slots=True)
class Sample:
    """Times are readings of perf_counter. Every latency counts from `planned`."""

    planned: float
    sent: float
    ended: float = 0.0
    chunks: list[float] = field(default_factory=list)  # when each piece of a stream's text came
    is_finished: bool = False  # the server has said that the reply is whole
    prompt_tokens: int | None = None  # these three as the server reports them
    cached_tokens: int | None = None
    output_tokens: int | None = None
    stages: dict[str, float] = field(default_factory=dict)  # milliseconds, from Server-Timing
    error: str | None = None  # its kind, such as "HTTP 429"
    detail: str = ""

    @property
    def latency(self) -> float:
        return self.ended - self.planned

    @property
    def first_token(self) -> float | None:
        return self.chunks[0] - self.planned if self.chunks else None

    @property
    def tokens(self) -> int:
        """Without a count from the server, a chunk is taken to be a token."""
        return len(self.chunks) if self.output_tokens is None else self.output_tokens

    @property
    def per_token(self) -> float | None:
        if len(self.chunks) < 2 or self.tokens < 2:
            return None
        return (self.chunks[-1] - self.chunks[0]) / (self.tokens - 1)


def parse_server_timing(header: str) -> dict[str, float]:
    stages: dict[str, float] = {}
    for entry in re.sub(r'desc="(?:\\.|[^"\\])*"', "", header).split(","):
        if match := re.match(r'(?a)\s*([\w.!#$%&\'*+^`|~-]+).*?;\s*dur\s*=\s*"?([^;"\s]+)', entry):
            with suppress(ValueError):
                if isfinite(duration := float(match[2])):
                    stages[match[1]] = stages.get(match[1], 0.0) + duration
    return stages


def printable(text: str) -> str:
    """A server's words, made safe for a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
