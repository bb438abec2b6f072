"""The routes of operators and their tools: probes, metrics and facts."""

from contextlib import suppress

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.registry import ModelRegistry
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.api.version import VERSION
from shardline_router.engine.lifecycle import DRAINING, LOADING
from shardline_router.errors import Unavailable
from shardline_router.http.wire import json_response


async def health(call: Call) -> Response:
    """A model whose shards are down must not take the server's other models out of service."""
    reasons = [model.unready_reason for model in call.registry.models.values()]
    reason = next((each for each in reasons if each in (LOADING, DRAINING)), None)
    if not reason and None in reasons:
        return Response()
    reason = reason or reasons[0]
    return json_response({"error": "unhealthy", "error_type": "healthcheck", "reason": reason}, 503)


async def live(call: Call) -> Response:
    return Response()


async def metrics(call: Call) -> Response:
    text = call.registry.render_metrics()
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _chat_form(registry: ModelRegistry, name: str) -> dict[str, object]:
    """Of a model that generates, once its tokenizer is loaded."""
    with suppress(KeyError, Unavailable):
        return {"chat": registry.contexts[name].codec.chat.form.summary()}
    return {}


def _card(registry: ModelRegistry, name: str) -> dict[str, object]:
    card = {"task": registry.models[name].platform, **registry.models[name].card()}
    if (model := registry.checkpoints.get(name)) is None:
        return card
    return {
        "model_id": model.id,
        "served_model_name": model.name,
        "model_sha": model.sha,
        "model_pipeline_tag": model.pipeline_tag,
        "model_dtype": None,  # this and the next two are on the card, once the shards are up
        "model_device_type": None,
        "weights_fingerprint": None,
        "quantize": model.quantize,
        "quantize_head": model.quantize_head,
        **({"sampling_defaults": model.sampling_defaults} if name in registry.contexts else {}),
        **_chat_form(registry, name),
        **card,
    }


async def info(call: Call) -> Response:
    """TGI's fields describe the first model that generates, or else the first model."""
    registry, api, key = call.registry, call.registry.api, call.trace.identity.key
    cards = {name: _card(registry, name) for name in registry.models}
    return json_response(
        {
            **cards[next(iter(registry.contexts or cards))],
            "max_best_of": api.max_best_of,
            "max_stop_sequences": api.max_stop_sequences,
            "max_top_n_tokens": api.max_top_n_tokens,
            "max_client_batch_size": api.max_client_batch_size,
            "validation_workers": api.validation_workers,
            "key_max_concurrent_requests": key and key.config.max_concurrent_requests,
            "router": "shardline",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
            **({"models": cards} if len(cards) > 1 else {}),
        }
    )


_READY = "200 when requests can be served, else 503 with the reason"

OPERATIONS = (
    Operation("GET", "/health", _READY, DIALECT, health, is_probe=True),
    Operation("GET", "/ping", _READY, DIALECT, health, is_probe=True),
    Operation("GET", "/", _READY, DIALECT, health, is_probe=True),
    Operation("GET", "/live", "200 while the router runs", DIALECT, live, is_probe=True),
    Operation("GET", "/metrics", "Prometheus metrics", DIALECT, metrics, is_probe=True),
    Operation("GET", "/info", "The model, the limits in force and the shards", DIALECT, info),
)
