"""What KServe says of the server and its models, as JSON. gRPC fills its messages from these."""

from typing import Any

from shardline_router.api.registry import ModelRegistry
from shardline_router.api.version import VERSION
from shardline_router.config import Function
from shardline_router.http.body import given
from shardline_router.http.wire import HttpError
from shardline_router.inference.model import Model
from shardline_router.inference.pipeline import Pipeline
from shardline_router.inference.statistics import Breakdown, Tally
from shardline_router.signature import TEXT, TensorSpec

Json = dict[str, Any]

MODEL_VERSION = "1"
SERVER = {
    "name": "shardline",
    "version": VERSION,
    "extensions": [
        *("binary_tensor_data", "generate", "model_configuration"),
        *("parameters", "schedule_policy", "statistics"),
    ],
}


def find(registry: ModelRegistry, name: str, version: str) -> Model:
    model = registry.find(name)
    if version not in ("", MODEL_VERSION):
        raise HttpError(404, "model_not_found", f"the only version is 1. {given(version)}")
    return model


def index(registry: ModelRegistry, only_ready: bool) -> list[Json]:
    reasons = {name: model.unready_reason for name, model in registry.models.items()}
    return [
        {"name": name, "version": MODEL_VERSION, "state": "UNAVAILABLE" if reason else "READY"}
        | {"reason": reason or ""}
        for name, reason in reasons.items()
        if not (reason and only_ready)
    ]


def metadata(model: Model) -> Json:
    inputs, outputs = (
        [
            {"name": name, "datatype": spec.datatype, "shape": list(spec.shape)}
            for name, spec in specs.items()
        ]
        for specs in (_inputs(model), model.signature.outputs)
    )
    head = {"name": model.name, "versions": [MODEL_VERSION], "platform": model.platform}
    return {**head, "inputs": inputs, "outputs": outputs}


def config(model: Model) -> Json:
    limits, has_rows = model.limits, model.signature.has_rows
    described: Json = {
        "name": model.name,
        "platform": model.platform,
        "backend": "shardline",
        "max_batch_size": (limits.max_batch_size or model.most_rows) if has_rows else 0,
        "input": [
            {**_declared(name, spec), "optional": spec.optional}
            for name, spec in _inputs(model).items()
        ],
        "output": [_declared(name, spec) for name, spec in model.signature.outputs.items()],
        "model_transaction_policy": {"decoupled": False},
    }
    if limits.max_batch_size and has_rows:
        described["dynamic_batching"] = {
            "max_queue_delay_microseconds": round(1e6 * limits.max_queue_delay),
            "default_queue_policy": {
                "default_timeout_microseconds": round(1e6 * (limits.queue_timeout or 0)),
                "allow_timeout_override": model.platform != "generation",
                "max_queue_size": limits.max_queued_requests or 0,
            },
        }
    if isinstance(model, Pipeline) and not isinstance(steps := model.config.body, Function):
        described["ensemble_scheduling"] = {
            "step": [
                {"model_name": step.model, "model_version": -1}
                | {"input_map": step.input_map, "output_map": step.output_map}
                for step in steps
            ]
        }
    return described


def statistics(model: Model) -> Json:
    """Triton's fields, with `overhead` and a pipeline's `steps`, which gRPC's messages lack."""
    totals, nothing = model.statistics, _duration(Tally())
    successes = Tally(totals.successes.count, sum(totals.successes.seconds.values()))
    described = {
        "name": model.name,
        "version": MODEL_VERSION,
        "last_inference": int(1000 * totals.last_request),
        "inference_count": totals.rows,
        "execution_count": sum(tally.count for tally in totals.batches.values()),
        "inference_stats": {
            "success": _duration(successes),
            "fail": _duration(totals.failures),
            **_parts(totals.successes),
            "cache_hit": nothing,
            "cache_miss": nothing,
        },
        "batch_stats": [
            {
                "batch_size": rows,
                "compute_input": _duration(Tally(tally.count)),
                "compute_infer": _duration(tally),
                "compute_output": _duration(Tally(tally.count)),
            }
            for rows, tally in sorted(totals.batches.items())
        ],
        "memory_usage": [],
        "response_stats": {},
    }
    if isinstance(model, Pipeline):
        described["steps"] = {name or model.name: _parts(s) for name, s in totals.steps.items()}
    return described


def _inputs(model: Model) -> dict[str, TensorSpec]:
    """Triton's tools want a dimension beside the rows, and [n, 1] is accepted for [n]."""
    inputs = model.signature.inputs.items()
    return {name: spec._replace(dims=spec.dims or (1,) * spec.has_rows) for name, spec in inputs}


def _declared(name: str, spec: TensorSpec) -> Json:
    datatype = "STRING" if spec.datatype == TEXT else spec.datatype
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": list(spec.dims)}


def _parts(breakdown: Breakdown) -> Json:
    parts = breakdown.seconds.items()
    return {part: _duration(Tally(breakdown.count, seconds)) for part, seconds in parts}


def _duration(tally: Tally) -> Json:
    return {"count": tally.count, "ns": max(round(1e9 * tally.seconds), 0)}
