"""Every flag, declared once. The parser, the environment and docs/flags.md all come from here.

A process is handed whole sections: its config is a subclass of the section, with what the launcher
has worked out added. So a secret belongs in a section that only those who need it are handed.
"""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from shardline_checkpoint.config import (
    DType,
    KvCacheDType,
    ModelImpl,
    Quantize,
    QuantizeHead,
    RopeScaling,
)
from shardline_proto.flag_values import (
    ADDRESSES,
    BOOLEAN,
    FRACTION,
    IP_ADDRESS,
    LOG_LEVEL,
    NOT_NEGATIVE,
    PATH,
    PORT,
    POSITIVE,
    SIZES,
    SWITCH,
    TEXT,
    Kind,
    choice,
    whole,
)

Device = Literal["cpu", "cuda"]
BackendName = Literal["auto", "reference", "cpu", "cuda"]
CollectivesName = Literal["auto", "shm", "gloo", "nccl"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
Command = Literal["serve", "router", "shard"]
Commands = tuple[Command, ...]
EVERY: Commands = get_args(Command)
ROUTING: Commands = ("serve", "router")
SERVE: Commands = ("serve",)
ROUTER: Commands = ("router",)
SHARD: Commands = ("shard",)


@dataclass(frozen=True)
class Flag:
    kind: Kind
    help: str
    default: Any = None
    short: str | None = None
    repeats: bool = False
    secret: bool = False  # kept out of reprs, and of the shards' environment
    commands: Commands = ()  # that take it; if empty, those of its section

    @property
    def shown_default(self) -> str:
        if self.default in (None, ()) or self.kind is SWITCH:
            return ""
        return json.dumps(self.default, default=str).strip('"').removesuffix(".0")


def flag(
    kind: Kind, help: str, default: Any = None, *, short: str | None = None, of: Commands = ()
) -> Any:
    return field(default=default, metadata={"flag": Flag(kind, help, default, short, commands=of)})


def switch(help: str, *, short: str | None = None) -> Any:
    return flag(SWITCH, help, False, short=short)


def repeated(kind: Kind, help: str, *, of: Commands = ()) -> Any:
    return field(default=(), metadata={"flag": Flag(kind, help, (), repeats=True, commands=of)})


def secret(help: str, *, repeats: bool = False) -> Any:
    default = () if repeats else None
    declaration = Flag(TEXT, help, default, repeats=repeats, secret=True)
    return field(default=default, repr=False, metadata={"flag": declaration})


def one_of(literal: object) -> Kind:
    return choice(*get_args(literal))


def declared(section: Any) -> dict[str, Flag]:
    flags = {each.name: each.metadata["flag"] for each in fields(section)}
    return {name: replace(f, commands=f.commands or section.commands) for name, f in flags.items()}


@dataclass(frozen=True)
class ModelFlags:
    """Model"""

    commands: ClassVar = EVERY
    model_id: str = flag(
        TEXT,
        "A Hub id, a folder, or a GGUF or ONNX file; `id:Q4_K_M` or `id:model.onnx` chooses a file",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    revision: str | None = flag(TEXT, "A branch, tag or commit on the Hub")
    draft_model_id: str | None = flag(TEXT, "A small model with the same tokens, to guess them")
    draft_revision: str | None = flag(TEXT, "Its branch, tag or commit")
    draft_head: bool = switch("Guess tokens with the checkpoint's own multi-token head")
    served_model_name: str | None = flag(
        TEXT, "The name that clients see; by default the id", of=ROUTING
    )
    served_model_alias: tuple[str, ...] = repeated(
        TEXT, "Another name that it is listed under and answers to", of=ROUTING
    )
    dtype: DType | Literal["auto"] | None = flag(
        choice("auto", *get_args(DType)), "By default the checkpoint's 16 bits, else float16"
    )
    kv_cache_dtype: KvCacheDType = flag(one_of(KvCacheDType), "auto means that of --dtype", "auto")
    quantize: Quantize | None = flag(one_of(Quantize), "Quantise the weights as they load")
    quantize_head: QuantizeHead | None = flag(
        one_of(QuantizeHead), "Quantise the head too, and an embedding tied to it"
    )
    model_impl: ModelImpl = flag(one_of(ModelImpl), "Whose code runs the model", "auto")
    rope_scaling: RopeScaling | None = flag(one_of(RopeScaling), "Stretch the rotary positions")
    rope_factor: float = flag(POSITIVE, "By how much; alone, it means linear", 1.0)
    trust_remote_code: bool = switch("Run Python code that comes with the model")
    tokenizer_config_path: Path | None = flag(PATH, "Another tokenizer_config.json", of=ROUTING)
    chat_template: str | None = flag(
        TEXT, "A Jinja file, or its text, in place of the checkpoint's template", of=ROUTING
    )
    ignore_generation_config: bool = switch(
        "On /v1, do not take sampling defaults from generation_config.json"
    )
    reasoning_parser: str | None = flag(
        TEXT,
        "Keep reasoning apart from the text of every chat. auto, or any of vLLM's names",
        of=ROUTING,
    )
    logprobs_mode: LogprobsMode = flag(
        one_of(LogprobsMode),
        "On /v1: the model's own, or those that a token was drawn from",
        "raw_logprobs",
        of=ROUTING,
    )
    watermark_gamma: float = flag(
        NOT_NEGATIVE, "The share of the vocabulary that a watermark favours", 0.5, of=ROUTING
    )
    watermark_delta: float = flag(NOT_NEGATIVE, "What it adds to their logits", 2.0, of=ROUTING)
    lora_adapters: tuple[str, ...] = repeated(
        TEXT, "LoRA adapters: `id`, `id@revision` or `name=path`, with commas between", of=ROUTING
    )
    enable_lora: bool = switch("Take adapters, though none is listed")
    max_image_tokens: int = flag(
        whole(4), "An image whose tokens follow its size is scaled down to so many", 4096
    )
    onnx_provider: tuple[str, ...] = repeated(
        TEXT, "An execution provider, as `cuda` or `tensorrt:OPTION=VALUE,...`", of=SERVE
    )
    onnx_batch_axis: bool | None = flag(
        BOOLEAN, "Whether a graph's first axis is its rows; by default, if it is free", of=SERVE
    )
    huggingface_hub_cache: Path | None = flag(PATH, "The folder for downloads")


@dataclass(frozen=True)
class ShardFlags:
    """Shards"""

    commands: ClassVar = ("serve", "shard")
    num_shard: int | None = flag(
        whole(1), "Tensor-parallel ranks; by default the visible GPUs", of=SERVE
    )
    sharded: bool | None = flag(
        BOOLEAN, "false means one shard unless --num-shard is given", of=SERVE
    )
    num_replicas: int = flag(
        whole(1),
        "Copies of the model, of --num-shard ranks each, behind the one queue",
        1,
        of=SERVE,
    )
    device: Device | None = flag(one_of(Device), "By default cuda, if there is a GPU")
    backend: BackendName = flag(one_of(BackendName), "Which kernels run the model", "auto")
    collectives: CollectivesName = flag(one_of(CollectivesName), "How ranks talk", "auto")
    exact: bool = switch("Give a request the same bits under any load, or else do not start")
    threads: int | None = flag(whole(1, 1024), "For each CPU rank; by default its share of cores")
    cuda_graphs: tuple[int, ...] | None = flag(SIZES, "Steps to capture, by tokens; 0 for none")
    fp8_activations: bool = flag(
        BOOLEAN,
        "Round activations to use FP8 weights on FP8 tensor cores, if there are any",
        True,
        of=EVERY,
    )
    int8_activations: bool = flag(
        BOOLEAN,
        "On a CPU, round activations to 8 bits for weights of 2 to 6 bits, except bitsandbytes'",
        True,
        of=EVERY,
    )
    cuda_memory_fraction: float = flag(FRACTION, "The share of each GPU's memory to use", 1.0)
    skip_memory_check: bool = switch("Load a model that the launcher expects not to fit")
    steps_in_flight: int | None = flag(
        whole(1, 2), "By default 2, though on a CPU only while every sequence decodes", of=ROUTING
    )
    prefix_caching: bool = flag(
        BOOLEAN, "Reuse the cache of prompts that begin alike", True, of=ROUTING
    )
    speculate: int = flag(
        whole(0, 16),
        "Tokens to guess in a step, at most; with a draft model or head, 0 means 6",
        0,
        of=ROUTING,
    )
    max_stream_delay_ms: float = flag(
        NOT_NEGATIVE,
        "How long a busy router may hold a token, to write it with the next",
        50.0,
        of=ROUTING,
    )
    step_timeout: float = flag(
        POSITIVE, "Seconds after which a step or a rank has hung", 60.0, of=EVERY
    )
    max_restarts: int = flag(
        whole(0), "Restarts of the shards allowed in 10 minutes", 3, of=ROUTING
    )


@dataclass(frozen=True)
class LimitFlags:
    """Limits"""

    commands: ClassVar = ROUTING
    max_concurrent_requests: int = flag(whole(1), "Sequences validating, waiting or running", 128)
    max_batch_size: int | None = flag(whole(1), "Sequences, or rows, running on each replica")
    max_queued_requests: int | None = flag(whole(0), "Sequences waiting; 0 means never wait")
    queue_timeout: float | None = flag(POSITIVE, "Seconds that a request may wait for a place")
    max_queue_delay_ms: float = flag(NOT_NEGATIVE, "How long an idle model gathers a batch", 0.0)
    max_input_tokens: int | None = flag(whole(1), "The longest prompt; by default the total - 1")
    max_input_length: int | None = flag(whole(1), "The older name of --max-input-tokens")
    max_total_tokens: int | None = flag(whole(2), "Prompt and output; by default the context")
    max_batch_prefill_tokens: int | None = flag(whole(1), "Prompt tokens a step; by default 4096")
    max_batch_total_tokens: int | None = flag(whole(2), "The KV cache; by default, from memory")
    max_recurrent_states: int | None = flag(whole(1), "Of a hybrid model; by default, from memory")
    max_images: int = flag(whole(0), "In one prompt; 0 leaves the vision tower out", 16, of=EVERY)
    max_image_pixels: int = flag(whole(1, 178_956_970), "In one image", 64_000_000)
    image_cache_tokens: int | None = flag(
        whole(1), "Embeddings of images that each replica keeps; by default 32768"
    )
    waiting_served_ratio: float = flag(NOT_NEGATIVE, "Newcomers needed per running sequence", 0.3)
    max_waiting_tokens: int = flag(whole(0), "Steps after which any number may join", 20)
    max_loras: int | None = flag(
        whole(1, 1024), "Adapters in a replica's memory; by default 8, or all if fewer"
    )
    max_lora_rank: int | None = flag(
        whole(1, 1024), "By default that of the listed adapters; 16 at least if others may come"
    )


@dataclass(frozen=True)
class ServerFlags:
    """Server"""

    commands: ClassVar = ROUTING
    config: Path | None = flag(PATH, "A TOML file of flags, models and pipelines", of=SERVE)
    hostname: str | None = flag(TEXT, "The IP address to bind; by default loopback")
    port: int = flag(PORT, "The HTTP port; 0 picks a free one", 3000, short="-p")
    prometheus_port: int | None = flag(PORT, "A second port, which serves only /metrics")
    grpc_port: int | None = flag(PORT, "A port for KServe over gRPC; 0 picks a free one")
    api_key: tuple[str, ...] = secret("A bearer token that callers must send", repeats=True)
    api_key_file: Path | None = flag(PATH, "A file of such tokens, one a line")
    admin_key: str | None = secret("Opens the routes that change adapters and weights, or pause")
    cors_allow_origin: tuple[str, ...] = repeated(TEXT, "An allowed origin; by default any")
    max_best_of: int = flag(whole(1), "The largest best_of", 2)
    max_stop_sequences: int = flag(whole(0), "Stop strings in a request", 32)
    max_top_n_tokens: int = flag(whole(0, 1024), "Alternatives reported for each token", 20)
    max_client_batch_size: int = flag(whole(1), "Prompts in one /v1/completions request", 128)
    disable_grammar_support: bool = switch("Refuse requests for structured output")
    validation_workers: int = flag(whole(1, 1024), "Threads that tokenize", 2)
    payload_limit: int | None = flag(
        whole(1), "Bytes in a request body; 32000000 if a model takes images (default: 2000000)"
    )
    image_hosts: tuple[str, ...] = repeated(
        TEXT, "`host` or `host:port` from which images may be fetched, with commas between"
    )
    image_timeout: float = flag(POSITIVE, "Seconds to fetch all of a request's images", 10.0)
    response_store_bytes: int = flag(
        whole(0), "Bytes of memory for stored /v1/responses; 0 stores none", 256_000_000
    )
    response_store_ttl: float = flag(POSITIVE, "Seconds that a response stays stored", 3600.0)
    max_connections: int = flag(whole(1), "Open connections", 4096)
    receive_timeout: float = flag(POSITIVE, "Seconds for a client to send its request", 30.0)
    send_timeout: float = flag(POSITIVE, "Seconds that a client may accept no bytes", 60.0)
    graceful_termination_timeout: float = flag(
        NOT_NEGATIVE, "Seconds to finish open requests after SIGTERM", 90.0, short="-g"
    )
    shard_uds_path: Path = flag(
        PATH, "Prefix of the private socket folder", Path("/tmp/shardline"), of=SERVE
    )
    compute_type: str | None = flag(TEXT, "The value of the x-compute-type header")
    otlp_endpoint: str | None = flag(TEXT, "An OpenTelemetry collector to send traces to")
    otlp_service_name: str = flag(
        TEXT, "The name in them; else OTEL_SERVICE_NAME", "text-generation-inference.router"
    )


@dataclass(frozen=True)
class HostFlags:
    """Several hosts"""

    commands: ClassVar = ("router", "shard")
    shard_addresses: tuple[tuple[str, ...], ...] = repeated(
        ADDRESSES, "Every rank of one replica, in any order", of=ROUTER
    )
    shard_host: str = flag(IP_ADDRESS, "The address that a shard binds", "127.0.0.1", of=SHARD)
    shard_port: int = flag(PORT, "Its port, to which LOCAL_RANK is added", 3100, of=SHARD)
    shard_secret: str | None = secret("What the router must know to use the shards")
    shard_secret_file: Path | None = flag(PATH, "A file that holds it")
    shard_tls_cert: Path | None = flag(PATH, "A shard's certificate chain, as PEM", of=SHARD)
    shard_tls_key: Path | None = flag(PATH, "Its private key", of=SHARD)
    shard_tls_ca: Path | None = flag(PATH, "Use TLS, and trust these certificates", of=ROUTER)


@dataclass(frozen=True)
class LogFlags:
    """Logs"""

    commands: ClassVar = EVERY
    log_level: str = flag(LOG_LEVEL, "The least that is logged", "info")
    json_output: bool = switch("Log JSON lines")
    env: bool = switch("Log versions and devices, then start", short="-e")


@dataclass(frozen=True)
class HarmlessFlags:
    """Accepted from TGI with a warning, as they change nothing here"""

    commands: ClassVar = SERVE
    master_addr: str | None = flag(TEXT, "Local ranks meet in a private folder")
    master_port: int | None = flag(PORT, "Local ranks meet in a private folder")
    enable_prefill_logprobs: bool = switch("Prompt logprobs are always available")
    disable_custom_kernels: bool = switch("--backend reference runs without custom kernels")
    usage_stats: str | None = flag(choice("on", "off", "no-stack"), "Nothing is ever reported")
    disable_usage_stats: bool = switch("Nothing is ever reported")
    disable_crash_reports: bool = switch("Nothing is ever reported")
    ngrok_authtoken: str | None = secret("There is no tunnel")
    ngrok_edge: str | None = flag(TEXT, "There is no tunnel")


@dataclass(frozen=True)
class RefusedFlags:
    """TGI's flags that are refused, as ignoring them would change the results"""

    commands: ClassVar = SERVE
    weights_cache_override: Path | None = flag(PATH, "Give the folder as --model-id")
    ngrok: bool = switch("Run ngrok beside the server")


@dataclass(frozen=True)
class Flags:
    model: ModelFlags
    shards: ShardFlags
    limits: LimitFlags
    server: ServerFlags
    hosts: HostFlags
    logs: LogFlags
    harmless: HarmlessFlags
    refused: RefusedFlags
