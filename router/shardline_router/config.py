"""What the router process is told. The launcher imports this, so it stays light."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardline_checkpoint.adapters.targets import Targets
from shardline_checkpoint.images.vision import Vision
from shardline_proto.flags import ModelFlags, ServerFlags, ShardFlags
from shardline_proto.functions import Function as Function
from shardline_router.signature import GENERATION, Signature


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    targets: Targets
    most_rank: int
    given: Mapping[str, tuple[str, Path]]  # by name: what --lora-adapters says, and its folder
    hub_cache: Path | None


@dataclass(frozen=True, kw_only=True)
class ServedModel(ModelFlags):
    """Its `quantize` is what the weights will be in, which the checkpoint may have decided."""

    id: str  # as given to --model-id
    name: str  # as clients see it
    folder: Path
    sha: str | None
    pipeline_tag: str | None
    vocab_size: int
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)  # for /v1
    adapters: AdapterConfig | None = field(default=None, hash=False)
    vision: Vision | None = None
    start_id: int | None = None  # of an encoder-decoder: its decoder's first token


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
    max_recurrent_states: int | None = None  # as asked; the shards report how many there are
    max_loras: int | None = None  # both are None for a model that takes no adapters
    max_lora_rank: int | None = None
    max_images: int = 0  # these three are 0 for a model that takes none
    max_image_pixels: int = 0
    image_cache_tokens: int = 0

    @property
    def places(self) -> int:
        """The most sequences that one replica can hold."""
        return min(
            self.max_batch_size or self.max_concurrent_requests, self.max_concurrent_requests
        )


@dataclass(frozen=True, kw_only=True)
class KeyConfig:
    """An API key, as docs/keys.md describes it. None is no limit."""

    name: str
    digests: frozenset[bytes] = field(default=frozenset(), repr=False)  # its secrets' SHA-256
    is_named: bool = True  # a plain key is given a name, and sees every key's requests in /debug
    weight: float = 1.0
    max_concurrent_requests: int | None = None  # sequences, over all the models
    tokens_per_minute: int | None = None
    best_priority: int | None = None
    models: frozenset[str] | None = None
    private_cache: bool = False


def digest_of(secret: str) -> bytes:
    return sha256(secret.encode(errors="surrogateescape")).digest()


@dataclass(frozen=True, kw_only=True)
class ApiConfig(ServerFlags):
    payload_limit: int = field()  # as the launcher has settled it
    api_keys: tuple[str, ...] = field(repr=False)  # from both flags
    named_keys: tuple[KeyConfig, ...] = ()  # with neither kind, every route is open


class Reload(NamedTuple):
    """What the flags and files say now. Values are by the names of the fields that they replace."""

    api: Mapping[str, Any]
    limits: Mapping[str, Mapping[str, Any]]  # of each model and pipeline
    needs_restart: tuple[str, ...]  # the other changes


class ConfigSource(Protocol):
    """Both block, and raise SetupError for a file that cannot be used."""

    def read(self) -> Reload: ...

    def read_keys(self) -> Mapping[str, Any]:
        """Only the keys' fields of ApiConfig, from the key files that `read` last found."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig(ShardFlags):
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
class WorkerConfig(ShardFlags):
    """A model whose replicas are one process each, and take a batch of rows at a time."""

    model: ServedModel
    limits: RowLimits
    signature: Signature
    platform: str  # as KServe reports it
    shard_addresses: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(WorkerConfig):
    """An embedding model, a reranker or a classifier."""

    max_input_tokens: int  # a longer row is cut
    prompt: str  # goes before every text
    lower_case: bool
    sigmoid: bool  # turns each logit into a score. A classifier without it has a softmax
    labels: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Step:
    """In both maps a key is the model's name for a tensor, and its value is the pipeline's."""

    model: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    parameters: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    body: tuple[Step, ...] | Function
    signature: Signature
    limits: RowLimits  # with no max_batch_size, each request runs at once and alone
    replicas: int = 1  # batches that may run at a time
    process: ShardFlags | None = None  # if its function has a process of its own


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    models: Mapping[str, GeneratorConfig | WorkerConfig]  # by their names in KServe
    pipelines: Mapping[str, PipelineConfig]
    api: ApiConfig
    grpc_address: str | None = None
    source: ConfigSource | None = None
    dropped_lines: Callable[[], int] = int  # of the server's output
