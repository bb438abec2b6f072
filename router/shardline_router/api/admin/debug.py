"""The routes that show where time goes: recent requests, and the present load."""

from time import monotonic

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.http.wire import HttpError, json_response
from shardline_router.telemetry.journal import KEPT, Journal
from shardline_router.telemetry.request_trace import Report, RequestTrace, summary

_LISTED = 20  # of each kind
_FRESH = {"cache-control": "no-store"}


def operations_for(journal: Journal) -> tuple[Operation, ...]:
    async def one(call: Call) -> Response:
        if found := journal.find(call.http.path_params["id"]):
            return json_response(_describe(*found), headers=_FRESH)
        message = f"no such request: the last {KEPT} successes and {KEPT} failures are kept"
        raise HttpError(404, "not_found", message)

    async def recent(call: Call) -> Response:
        newest_first = sorted(journal.recent(_LISTED), key=lambda found: -found[0].arrived)
        return json_response([_describe(*found) for found in newest_first], headers=_FRESH)

    async def status(call: Call) -> Response:
        models = [
            each._asdict() | {"meters": [meter._asdict() for meter in each.meters]}
            for each in (read() for read in journal.models)
        ]
        return json_response({"clock": monotonic(), "models": models}, headers=_FRESH)

    return (
        Operation("GET", "/debug/requests/{id}", "The stages of a recent request", DIALECT, one),
        Operation("GET", "/debug/requests", "The stages of the latest requests", DIALECT, recent),
        Operation("GET", "/debug/status", "The load, and what limits it now", DIALECT, status),
    )


def _describe(trace: RequestTrace, report: Report) -> dict[str, object]:
    return summary(trace, report) | {"age_ms": round(1000 * (monotonic() - trace.arrived), 3)}
