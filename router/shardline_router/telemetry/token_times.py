"""Time to the first token and between tokens, with one reading of the clock for a whole step."""

from collections.abc import Mapping
from time import monotonic

from shardline_router.output import Output
from shardline_router.scheduling.plan import Sampled
from shardline_router.scheduling.sequence import Sequence
from shardline_router.telemetry.metrics import RequestMetrics


def time_tokens(
    sampled: list[Sampled], outputs: Mapping[Sequence, Output], metrics: RequestMetrics
) -> None:
    """Most sequences had their last token in one step, so equal gaps are observed together."""
    now, earlier = monotonic(), []
    for token in sampled:
        if (output := outputs.get(token[0])) is None:
            continue
        earlier.append(output.last_token_at)
        if not output.last_token_at and (generation := output.generation).first_token is None:
            generation.first_token = now - generation.arrived
            metrics.first_token.observe(generation.first_token)
        output.last_token_at = now
    metrics.tokens.value += len(earlier)
    for moment in set(earlier) - {0.0}:
        metrics.between_tokens.observe(now - moment, times=earlier.count(moment))
