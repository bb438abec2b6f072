"""The routes that show where time goes: recent requests, and the present load."""

from time import monotonic

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.http.wire import HttpError, json_response
from shardline_router.scheduling.accounts import Key
from shardline_router.telemetry.journal import KEPT, Journal
from shardline_router.telemetry.request_trace import Report, RequestTrace, summary
from shardline_router.telemetry.usage import usage

_LISTED = 20  # of each kind
_FRESH = {"cache-control": "no-store"}


def operations_for(journal: Journal) -> tuple[Operation, ...]:
    async def one(call: Call) -> Response:
        if (found := journal.find(call.http.path_params["id"])) and _shown(call, found[0]):
            return json_response(_describe(*found), headers=_FRESH)
        message = f"no such request: the last {KEPT} successes and {KEPT} failures are kept"
        raise HttpError(404, "not_found", message)

    async def recent(call: Call) -> Response:
        start = call.http.query_params.get("search", "")
        found = journal.recent(
            _LISTED, lambda each: each.id.startswith(start) and _shown(call, each)
        )
        newest_first = sorted(found, key=lambda each: -each[0].arrived)
        return json_response([_describe(*each) for each in newest_first], headers=_FRESH)

    async def status(call: Call) -> Response:
        registry = call.registry
        names = {*registry.models, *(each.model.name for each in registry.contexts.values())}
        models = [
            each._asdict() | {"meters": [meter._asdict() for meter in each.meters]}
            for each in (read() for read in journal.models)
            if each.model in names
        ]
        keys = [usage(key) for key in registry.keys.accounts if _sees(call, key)]
        return json_response({"clock": monotonic(), "models": models, "keys": keys}, headers=_FRESH)

    return (
        Operation("GET", "/debug/requests/{id}", "The stages of a recent request", DIALECT, one),
        Operation("GET", "/debug/requests", "The stages of the latest requests", DIALECT, recent),
        Operation("GET", "/debug/status", "The load, and what limits it now", DIALECT, status),
    )


def _sees(call: Call, key: Key) -> bool:
    """A named key sees only what is its own."""
    own = call.trace.identity.key
    return own is None or own is key or not own.config.is_named


def _shown(call: Call, trace: RequestTrace) -> bool:
    return _sees(call, trace.identity.key)


def _describe(trace: RequestTrace, report: Report) -> dict[str, object]:
    return summary(trace, report) | {"age_ms": round(1000 * (monotonic() - trace.arrived), 3)}
