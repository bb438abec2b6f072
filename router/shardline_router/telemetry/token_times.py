"""Time to the first token and between tokens, with one reading of the clock for a whole step."""

from shardline_router.generation import LiveGeneration
from shardline_router.telemetry.metrics import RequestMetrics


def count_first(generation: LiveGeneration, now: float, metrics: RequestMetrics) -> None:
    metrics.tokens.value += 1
    if generation.first_token is None:
        generation.first_token = now - generation.arrived
        metrics.first_token.observe(generation.first_token)


def count_gaps(earlier: list[float], now: float, metrics: RequestMetrics) -> None:
    """For each later token of a step, when its sequence had the one before. Most are the same."""
    metrics.tokens.value += len(earlier)
    for moment in set(earlier):
        metrics.between_tokens.observe(now - moment, times=earlier.count(moment))
