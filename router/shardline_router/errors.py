"""Why a request fails. Each dialect renders these in its own shape."""

import logging
from traceback import format_tb

log = logging.getLogger(__name__)


class RequestError(Exception):
    """`kind` is the `err` label of tgi_request_failure; `param` names the field at fault."""

    kind = "generation"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(RequestError):
    """The request breaks a rule, and would on any retry."""

    kind = "validation"


class ContextTooLong(InvalidRequest):
    """The prompt, or the prompt and the output, pass a token limit."""


class PreviousResponseNotFound(InvalidRequest):
    """The response that a request continues is not stored."""


class TemplateError(InvalidRequest):
    """The model has no chat template, or the template refused the messages."""

    kind = "template"


class Overloaded(RequestError):
    """A limit on load is reached. The same request may succeed after `retry_after` seconds."""

    kind = "overloaded"
    retry_after = 1


class RateLimited(Overloaded):
    """A limit of the caller's own key is reached, whatever the load."""

    def __init__(self, rule: str, retry_after: int = 1) -> None:
        super().__init__(f"Rate limit reached: {rule}")
        self.retry_after = retry_after


class Unavailable(RequestError):
    """The server is loading, draining or has lost its shards."""

    kind = "unavailable"
    retry_after = 1

    @classmethod
    def because(cls, reason: str) -> "Unavailable":
        return cls(f"the server is unavailable: {reason}")


class QueueTimeout(Unavailable):
    """The request waited longer than --queue-timeout."""

    kind = "timeout"


class GenerationError(RequestError):
    """The model could not produce this request's next token."""


class CannotServe(Exception):
    """The server has to stop. The message says why, and is shown without a traceback."""


def log_defect(error: Exception) -> None:
    """For any other exception. Its message may quote the prompt, so only its place is logged."""
    frames = "".join(format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
