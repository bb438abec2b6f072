"""Time to the first token and between tokens, with one reading of the clock for a whole step."""

from shardline_router.engine.output import Output
from shardline_router.telemetry.metrics import RequestMetrics


class TokenTimes:
    """Of one replica. Nearly every token follows one from the step before, so those are
    counted together, and only the others one by one.
    """

    def __init__(self, metrics: RequestMetrics) -> None:
        self.last_step_at = -1.0  # when the step before was delivered
        self._metrics = metrics
        self._others = 0  # in this step

    def count_other(self, output: Output, now: float) -> None:
        """A first token, an accepted draft, or a token after steps that gave its sequence none."""
        self._others += 1
        state = output.state
        if output.last_token_at:
            self._metrics.between_tokens.observe(now - output.last_token_at)
        elif state.first_token is None:
            state.first_token = now - state.arrived
            self._metrics.first_token.observe(state.first_token)

    def end_step(self, tokens: int, now: float) -> None:
        """`tokens` includes the others."""
        self._metrics.tokens.value += tokens
        self._metrics.between_tokens.observe(now - self.last_step_at, times=tokens - self._others)
        self.last_step_at, self._others = now, 0
