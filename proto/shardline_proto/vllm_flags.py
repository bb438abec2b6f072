"""The flags of `vllm serve` that Shardline knows, each with what it becomes here.

A flag that has one name in both programs is listed only if vLLM spells its values differently.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

Arity = Literal["none", "one", "several"]


@dataclass(frozen=True)
class Alias:
    """`convert` gives the values of `target` for one of vLLM's. Its ValueError holds a hint."""

    target: str
    note: str = ""
    convert: Callable[[str], list[str]] = lambda text: [text]
    arity: Arity = "one"
    rest: str | None = None  # the flag for values after the first, if it is another


@dataclass(frozen=True)
class Idle:
    """Accepted with a warning. If `only` has values, any other would change the results."""

    reason: str
    arity: Arity = "one"
    only: tuple[str, ...] = ()


def _fixed(target: str, value: str) -> Alias:
    return Alias(target, f"With the value {value}", lambda _: [value], "none")


def _renamed(target: str, names: Mapping[str, str]) -> Alias:
    note = ", ".join(f"{theirs} is {ours}" for theirs, ours in names.items())
    return Alias(target, note, lambda text: [names.get(text, text)])


def _count(text: str) -> list[str]:
    if text.lower() in ("auto", "-1"):
        return []
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text)):
        return [text]
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
    return [str(round(float(match[1]) * unit))]


def _origins(text: str) -> list[str]:
    try:
        origins = json.loads(text)
    except ValueError:
        origins = None
    if not origins or not isinstance(origins, list):  # with none, any origin would be allowed
        raise ValueError("""must be a JSON list of origins, such as '["https://a.example"]'""")
    return list(map(str, origins))


def _generation_config(text: str) -> list[str]:
    if text not in ("auto", "vllm"):
        raise ValueError("must be auto or vllm. Put other defaults in the model's own folder")
    return ["true"] if text == "vllm" else []


def _adapter(text: str) -> list[str]:
    if not text.lstrip().startswith("{"):
        return [text]
    try:
        return ["{name}={path}".format_map(json.loads(text))]
    except (ValueError, KeyError):
        raise ValueError("must be name=path, or JSON with a name and a path") from None


def _not_yaml(text: str) -> list[str]:
    if text.endswith((".yaml", ".yml")):
        raise ValueError("takes a TOML file here, whose keys are Shardline's own flags")
    return [text]


_COUNTS = "8k is 8000 and 8K is 8192"
_QUANTIZATIONS = {"bitsandbytes": "bitsandbytes-nf4", "awq_marlin": "awq", "gptq_marlin": "gptq"}

ALIASES: Mapping[str, Alias] = {
    "--model": Alias("--model-id", "So is a word that follows no flag"),
    "--served-model-name": Alias(
        "--served-model-name",
        "Names after the first are --served-model-alias",
        arity="several",
        rest="--served-model-alias",
    ),
    "--lora-modules": Alias(
        "--lora-adapters", "`name=path`, or JSON with those two", _adapter, "several"
    ),
    "--host": Alias("--hostname"),
    "--api-key": Alias("--api-key", "It may be followed by several keys", arity="several"),
    "--allowed-origins": Alias("--cors-allow-origin", "A JSON list", _origins),
    "--config": Alias("--config", "TOML, and not YAML", _not_yaml),
    "--tensor-parallel-size": Alias("--num-shard"),
    "--data-parallel-size": Alias("--num-replicas"),
    "--gpu-memory-utilization": Alias("--cuda-memory-fraction"),
    "--device-memory-utilization": Alias("--cuda-memory-fraction"),
    "--max-model-len": Alias("--max-total-tokens", f"{_COUNTS}; auto is the default", _count),
    "--max-num-seqs": Alias(
        "--max-batch-size", "--max-concurrent-requests then defaults to at least two full batches"
    ),
    "--max-num-batched-tokens": Alias("--max-batch-prefill-tokens", _COUNTS, _count),
    "--max-logprobs": Alias("--max-top-n-tokens"),
    "--dtype": _renamed("--dtype", {"half": "float16", "float": "float32"}),
    "--kv-cache-dtype": _renamed(
        "--kv-cache-dtype", dict.fromkeys(("fp8", "fp8_e4m3"), "fp8_e4m3fn")
    ),
    "--quantization": _renamed("--quantize", _QUANTIZATIONS),
    "--model-impl": _renamed("--model-impl", {"vllm": "native"}),
    "--generation-config": Alias(
        "--ignore-generation-config", "If it is vllm; auto is the default", _generation_config
    ),
    "--download-dir": Alias("--huggingface-hub-cache"),
    "--enable-prefix-caching": _fixed("--prefix-caching", "true"),
    "--no-enable-prefix-caching": _fixed("--prefix-caching", "false"),
    "--async-scheduling": _fixed("--steps-in-flight", "2"),
    "--no-async-scheduling": _fixed("--steps-in-flight", "1"),
    "--enforce-eager": _fixed("--cuda-graphs", "0"),
    "--otlp-traces-endpoint": Alias("--otlp-endpoint"),
    "--shutdown-timeout": Alias("--graceful-termination-timeout"),
}

SHORT: Mapping[str, str] = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-dc": "--diffusion-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
}

_LOG = "Each request has one log line, without its text; --log-level warning leaves it out"

IDLE: Mapping[str, Idle] = {
    "--max-cpu-loras": Idle("Any number of adapters may be registered"),
    "--tool-call-parser": Idle("Calls are parsed in the form that the chat template writes"),
    "--enable-auto-tool-choice": Idle("The model may always choose a tool", "none"),
    "--chat-template-content-format": Idle("Text parts are joined", only=("auto", "string")),
    "--enable-chunked-prefill": Idle("Prompts are always computed in chunks", "none"),
    "--scheduling-policy": Idle("Requests are served by priority, then in order of arrival"),
    "--seed": Idle("A request is repeatable if it has a seed of its own"),
    "--swap-space": Idle("A preempted sequence is computed again"),
    "--disable-custom-all-reduce": Idle("--collectives chooses how ranks talk", "none"),
    "--distributed-executor-backend": Idle(
        "Shards are local processes. For several hosts, use `shardline shard` under torchrun",
        only=("mp", "uni"),
    ),
    "--pipeline-parallel-size": Idle(
        "Each rank holds a slice of every layer: use --tensor-parallel-size", only=("1",)
    ),
    "--load-format": Idle(
        "The checkpoint's files decide how it is read",
        only=("auto", "hf", "safetensors", "gguf", "bitsandbytes"),
    ),
    "--tokenizer-mode": Idle(
        "The checkpoint's files decide the tokenizer", only=("auto", "hf", "mistral")
    ),
    "--enable-prompt-tokens-details": Idle("Usage always has the cached tokens", "none"),
    "--enable-request-id-headers": Idle("Replies always have x-request-id", "none"),
    "--enable-offline-docs": Idle("/docs never needs the network", "none"),
    "--root-path": Idle("The pages work under any prefix that a proxy strips"),
    "--enable-log-requests": Idle(_LOG, "none"),
    "--disable-log-requests": Idle(_LOG, "none"),
    "--disable-uvicorn-access-log": Idle(_LOG, "none"),
    "--uvicorn-log-level": Idle("--log-level applies to every process"),
    "--disable-log-stats": Idle("Statistics are at /metrics, and never in the log", "none"),
}

# These are refused. Each hint is followed by the flags that get it.
_HINTS = {
    "Serve a folder that holds the model with the tokenizer and configuration that you want": """
        tokenizer tokenizer-revision code-revision hf-config-path hf-overrides config-format
        skip-tokenizer-init disable-sliding-window""",
    "Set HF_TOKEN in the environment": "hf-token",
    "The checkpoint decides whether a model generates, embeds or reranks, and how it pools": """
        runner convert task pooler-config override-pooler-config enable-flash-late-interaction""",
    "Put the defaults in the model's generation_config.json": "override-generation-config",
    "Use --quantize, or a checkpoint that is already quantised": """
        quantization-config allow-deprecated-quantization""",
    "Each rank reads its slices of the checkpoint's own files, and there is nothing to tune": """
        safetensors-load-strategy safetensors-prefetch-num-threads safetensors-prefetch-block-size
        model-loader-extra-config ignore-patterns use-tqdm-on-load pt-load-map-location
        max-parallel-loading-workers""",
    "Sampling is set by each request, and logprobs on /v1 are the model's own": """
        use-fp64-gumbel return-sampling-mask enable-batch-sharded-sampling
        enable-return-routed-experts enable-trace-replay aux-output-config""",
    "There are no plug-ins. A pipeline in --config can run your own Python around a model": """
        model-class-overrides logits-processors io-processor-plugin reasoning-parser-plugin
        tool-parser-plugin tool-server worker-cls worker-extension-cls scheduler-cls middleware
        additional-config""",
    "Nothing sleeps. Under --admin-key, /pause and new weights from disk serve a trainer": """
        enable-sleep-mode sleep-mode-backend sleep-mode-offload-cudagraph enable-cumem-allocator
        sleep-preserve-parameter-names enable-nccl-comm-suspend weight-transfer-config""",
    "--validation-workers sets the threads that tokenize, in the one router": """
        renderer-num-workers api-server-count""",
    "--backend chooses all of the kernels, and nothing is compiled from the model": """
        attention-backend attention-config disable-cascade-attn mamba-backend mamba-ssu-algorithm
        ir-op-priority enable-flashinfer-autotune monokernel moe-backend linear-backend
        sparse-indexer-topk-backend compilation-config kernel-config optimization-level
        performance-mode gdn-prefill-backend kda-prefill-backend kda-decode-backend""",
    "Use --cuda-graphs, with sizes such as 1,2,4": """
        cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture""",
    "For several hosts, run `shardline shard` under torchrun, and `shardline router` in front": """
        nnodes node-rank headless ray-workers-use-nsight""",
    "--num-replicas puts copies behind one queue. On several hosts, use `shardline router`": """
        data-parallel-rank data-parallel-start-rank data-parallel-size-local data-parallel-address
        data-parallel-rpc-port data-parallel-backend data-parallel-hybrid-lb dp-sync-interval
        data-parallel-external-lb data-parallel-multi-port-external-lb
        data-parallel-supervisor-port dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
        dp-supervisor-probe-failure-threshold disable-nccl-for-dp-synchronization""",
    "--tensor-parallel-size is the one way to split a model, with or without experts": """
        decode-context-parallel-size prefill-context-parallel-size dcp-comm-backend dcp-q-replicate
        dcp-kv-cache-interleave-size cp-kv-cache-interleave-size enable-hc-sp enable-expert-parallel
        enable-ep-weight-filter all2all-backend enable-dbo ubatch-size dbo-decode-token-threshold
        dbo-prefill-token-threshold enable-elastic-ep elastic-ep-max-dp-size enable-eplb eplb-config
        expert-placement-strategy enable-shm-tensor-arena""",
    "Failed shards are always restarted: see --step-timeout and --max-restarts": """
        distributed-timeout-seconds cpu-distributed-timeout-seconds enable-fault-tolerance
        fault-tolerance-config watchdog-config""",
    "Choose GPUs with CUDA_VISIBLE_DEVICES, and cores with taskset or numactl": """
        device-ids numa-bind numa-bind-nodes numa-bind-cpus""",
    "--max-batch-total-tokens sizes the cache, in tokens, and its layout is fixed": """
        block-size kv-cache-memory-bytes num-gpu-blocks-override watermark
        disable-hybrid-kv-cache-manager kv-sharing-fast-prefill swa-bounded-replay""",
    "--kv-cache-dtype applies to the keys and values of every layer": """
        kv-cache-dtype-skip-layers calculate-kv-scales""",
    "The prefix cache has one setting, --prefix-caching": """
        prefix-caching-hash-algo prefix-cache-retention-interval prefix-match-unit""",
    "The type and the layout of recurrent state are fixed": """
        mamba-cache-dtype mamba-ssm-cache-dtype mamba-block-size mamba-cache-mode
        enable-mamba-shared-prefix-checkpoint enable-mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds replayssm-buffer-len use-replayssm""",
    "Nothing is offloaded. To fit, use --quantize, --kv-cache-dtype or more shards": """
        kv-offloading-size kv-offloading-backend offload-backend cpu-offload-gb cpu-offload-params
        offload-group-size offload-num-in-group offload-prefetch-step offload-params""",
    "A cache stays in its replica, which computes both prompts and replies": """
        kv-transfer-config kv-events-config ec-transfer-config ec-manager-config enable-scale-out
        tokens-only""",
    "Images take only --max-images, --max-image-pixels, --image-hosts and --image-cache-tokens": """
        allowed-local-media-path allowed-media-domains enable-prompt-embeds language-model-only
        limit-mm-per-prompt enable-mm-embeds media-io-kwargs mm-processor-kwargs
        mm-processor-cache-gb mm-processor-cache-type mm-hasher-algorithm mm-encoder-only
        mm-shm-cache-max-object-size-mb mm-encoder-tp-mode mm-encoder-attn-backend
        mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path
        mm-encoder-fp8-scale-save-margin interleave-mm-strings skip-mm-profiling video-pruning-rate
        video-pruning-method mm-tensor-ipc mm-processor-device mm-ipc-gpu-memory-gb
        mm-device-do-normalize disable-chunked-mm-input trust-request-mm-kwargs default-mm-loras
        enable-tower-connector-lora""",
    "Adapters take only --lora-adapters, --max-loras and --max-lora-rank": """
        lora-dtype fully-sharded-loras lora-target-modules specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels""",
    "--speculate N guesses N tokens, from the text, --draft-model-id or --draft-head": """
        speculative-config spec-method spec-model spec-tokens speculative-model
        num-speculative-tokens""",
    "--max-batch-size and --max-batch-prefill-tokens bound a step": """
        max-num-scheduled-tokens max-num-active-seqs long-prefill-token-threshold
        long-prefill-token-threshold-adaptive scheduler-reserve-full-isl""",
    "--waiting-served-ratio and --max-waiting-tokens decide when prompts join a batch": """
        prefill-schedule-interval""",
    "--max-queued-requests and --max-concurrent-requests bound the queue, in sequences": """
        max-num-queued-reqs max-num-queued-tokens""",
    "A stream has an event for each token, and a comment when it has been quiet for 5 to 10 s": """
        stream-interval sse-keep-alive-interval""",
    "The log is set by --log-level and --json-output, and never holds a prompt or a reply": """
        logging-config log-config-file max-log-len enable-log-outputs enable-log-deltas
        log-error-stack disable-access-log-for-endpoints aggregate-engine-logging
        enable-logging-iteration-details jit-monitor-mode jit-monitor-verbose""",
    "/metrics, Server-Timing and /debug are always on, and --otlp-endpoint adds traces": """
        show-hidden-metrics-for-version collect-detailed-traces per-request-spec-decode-metrics
        kv-cache-metrics kv-cache-metrics-sample custom-histogram-buckets cudagraph-metrics
        enable-layerwise-nvtx-tracing enable-mfu-metrics profiler-config enable-per-request-metrics
        enable-server-load-tracking""",
    "Send `chat_template_kwargs` with each request, or set the values in --chat-template": """
        default-chat-template-kwargs""",
    "A request cannot bring a template: give it as --chat-template": "trust-request-chat-template",
    "Reasoning is learnt from the chat template, and each request says how much it wants": """
        reasoning-config reasoning-effort-map anthropic-disabled-thinking-effort""",
    "llguidance enforces every schema, and `strict` in a request says how fully": """
        structured-outputs-config guided-decoding-backend tool-strict-level""",
    "With a `tool_choice` of none, the tools are always left out": """
        exclude-tools-when-tool-choice-none""",
    "Ask for usage in each request, with `stream_options`": "enable-force-include-usage",
    "The form of replies is fixed": """
        response-role return-tokens-as-token-ids fingerprint-mode fingerprint-value""",
    "/info describes the model, and /tokenize and /chat_tokenize show its tokens": """
        enable-tokenizer-info-endpoint""",
    "The server speaks plain HTTP on a TCP port: put a proxy in front of it": """
        uds ssl-keyfile ssl-certfile ssl-ca-certs enable-ssl-refresh ssl-cert-reqs ssl-ciphers""",
    "--cors-allow-origin is the one setting for CORS": """
        allow-credentials allowed-methods allowed-headers""",
    "--api-key guards the OpenAPI document": "disable-fastapi-docs",
    "--grpc-port serves KServe's protocol, beside HTTP": "grpc",
    "No VLLM_ variable is read": "fail-on-environ-validation",
    "Shardline has nothing like it": """
        watermark-config diffusion-config engram-config cohere-is-reasoning-model cohere-format""",
}
HINTS: Mapping[str, str] = {
    f"--{name}": hint for hint, names in _HINTS.items() for name in names.split()
}
