"""What each API key has used, for /metrics and /debug/status."""

from collections.abc import Callable, Iterable, Iterator

from shardline_router.errors import Overloaded
from shardline_router.scheduling.accounts import Account
from shardline_router.telemetry.instruments import Labels
from shardline_router.telemetry.metrics import FAILURES, Series
from shardline_router.telemetry.request_trace import SUCCESS

Rows = Iterator[tuple[Labels, float]]


def declare_usage(series: Series, accounts: Callable[[], Iterable[Account]]) -> None:
    """A key's series come and go with it."""

    def requests() -> Rows:
        for account in accounts():
            for outcome in (SUCCESS, *FAILURES):
                yield {"key": account.name, "outcome": outcome}, account.outcomes[outcome]

    def tokens() -> Rows:
        for account in accounts():
            yield {"key": account.name, "kind": "prompt"}, account.prompt_tokens
            yield {"key": account.name, "kind": "generated"}, account.generated_tokens

    def sequences() -> Rows:
        return (({"key": account.name}, account.sequences) for account in accounts())

    series.table("shardline_key_requests_total", "A key's requests", "counter", requests)
    series.table("shardline_key_tokens_total", "A key's tokens", "counter", tokens)
    series.table("shardline_key_sequences", "A key's open sequences", "gauge", sequences)


def usage(account: Account) -> dict[str, object]:
    config = account.config
    return {
        "name": config.name,
        "weight": config.weight,
        "sequences": account.sequences,
        "max_sequences": config.max_concurrent_requests,
        "tokens_per_minute": config.tokens_per_minute,
        "requests": account.outcomes.total(),
        "refused": account.outcomes[Overloaded.kind],
        "prompt_tokens": account.prompt_tokens,
        "generated_tokens": account.generated_tokens,
    }
