"""What the router process is told. The launcher imports this, so it stays light."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardline_router.signature import GENERATION, Signature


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
class QueueLimits:
    """The limits of docs/limits.md, under their flags' names. None is no limit."""

    max_concurrent_requests: int
    max_queued_requests: int | None
    max_batch_size: int | None
    queue_timeout: float | None  # seconds
    max_queue_delay: float = 0.0  # seconds

    def describe(self) -> str:
        values = {name.replace("_", "-"): value for name, value in vars(self).items()}
        values["max-queue-delay-ms"] = 1000 * values.pop("max-queue-delay")
        return " ".join(
            f"--{name} {'none' if value is None else value}" for name, value in values.items()
        )


@dataclass(frozen=True, kw_only=True)
class RowLimits(QueueLimits):
    """Where rows are batched: `max_batch_size` counts rows, and the other limits requests."""

    max_batch_prefill_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Limits(QueueLimits):
    """Of a model that generates. They count sequences."""

    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int | None  # None until the shards have sized the cache
    waiting_served_ratio: float
    max_waiting_tokens: int

    @property
    def places(self) -> int:
        """The most sequences that one replica can hold."""
        return min(
            self.max_batch_size or self.max_concurrent_requests, self.max_concurrent_requests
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
class GeneratorConfig:
    model: ServedModel
    limits: Limits
    engine: EngineConfig
    shard_addresses: tuple[tuple[str, ...], ...]  # for each replica, for each rank

    @property
    def signature(self) -> Signature:
        return GENERATION


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """An embedding or reranking model."""

    model: ServedModel
    limits: RowLimits
    signature: Signature
    max_input_tokens: int  # a longer row is cut
    prompt: str  # goes before every text
    lower_case: bool
    sigmoid: bool  # turns a reranker's logit into its score
    step_timeout: float
    max_restarts: int
    shard_addresses: tuple[tuple[str, ...], ...]  # one rank for each replica


@dataclass(frozen=True, kw_only=True)
class Step:
    """In both maps a key is the model's name for a tensor, and its value is the pipeline's."""

    model: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    parameters: Mapping[str, object]


@dataclass(frozen=True)
class Function:
    path: Path
    name: str


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    body: tuple[Step, ...] | Function
    signature: Signature
    limits: RowLimits  # with no max_batch_size, each request runs at once and alone
    replicas: int = 1  # batches that may run at a time


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    models: Mapping[str, GeneratorConfig | EncoderConfig]  # by their names in KServe
    pipelines: Mapping[str, PipelineConfig]
    api: ApiConfig
    graceful_termination_timeout: float
    otlp_endpoint: str | None = None
    otlp_service_name: str = ""
    grpc_address: str | None = None
