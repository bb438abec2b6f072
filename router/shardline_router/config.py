"""What the router process is told. The launcher imports this, so it stays light."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    id: str  # as given to --model-id
    name: str  # as clients see it
    folder: Path
    sha: str | None
    pipeline_tag: str | None
    vocab_size: int
    quantize: str | None
    tokenizer_config_path: Path | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of docs/limits.md, under their flags' names. None is no limit."""

    max_concurrent_requests: int
    max_queued_requests: int | None
    max_batch_size: int | None
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int | None  # None until the shards have sized the cache
    waiting_served_ratio: float
    max_waiting_tokens: int
    queue_timeout: float | None  # seconds
    max_queue_delay: float = 0.0  # seconds

    @property
    def places(self) -> int:
        """The most sequences that one shard group can hold."""
        return min(
            self.max_batch_size or self.max_concurrent_requests, self.max_concurrent_requests
        )

    def describe(self) -> str:
        values = {name.replace("_", "-"): value for name, value in vars(self).items()}
        values["max-queue-delay-ms"] = 1000 * values.pop("max-queue-delay")
        return " ".join(
            f"--{name} {'none' if value is None else value}" for name, value in values.items()
        )


@dataclass(frozen=True, kw_only=True)
class ApiConfig:
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int
    validation_workers: int
    payload_limit: int
    disable_grammar_support: bool
    cors_allow_origin: tuple[str, ...]  # empty allows any
    api_keys: tuple[str, ...]  # empty leaves every route open
    send_timeout: float
    receive_timeout: float
    max_connections: int
    compute_type: str | None


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    prefix_caching: bool
    speculate: int
    steps_in_flight: int | None  # None takes what suits the backend
    step_timeout: float
    max_restarts: int
    least_total_tokens: int  # a small cache may lower max_total_tokens, down to this


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    model: ServedModel
    limits: Limits
    api: ApiConfig
    engine: EngineConfig
    shard_addresses: tuple[tuple[str, ...], ...]  # for each replica, for each rank
    graceful_termination_timeout: float
    otlp_endpoint: str | None = None
    otlp_service_name: str = ""
