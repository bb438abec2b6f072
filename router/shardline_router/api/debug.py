"""The routes that show where time goes: recent requests, the present load, and the page of both."""

from importlib.resources import files
from time import monotonic

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.api.wire import HttpError, json_response
from shardline_router.telemetry.journal import KEPT, Journal
from shardline_router.telemetry.visit import Report, Visit, summary

_LISTED = 20  # of each kind
_FRESH = {"cache-control": "no-store"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_PAGE_FILES = (
    ("/ui", "index.html", "text/html", "The live page"),
    ("/ui/page.css", "page.css", "text/css", "Its style"),
    ("/ui/page.js", "page.js", "text/javascript", "Its script"),
)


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
        *(_page_file(*file) for file in _PAGE_FILES),
    )


def _describe(visit: Visit, report: Report) -> dict[str, object]:
    return summary(visit, report) | {"age_ms": round(1000 * (monotonic() - visit.arrived), 3)}


def _page_file(path: str, name: str, media_type: str, about: str) -> Operation:
    """It holds no data, so it needs no key: the page asks for one."""
    content = files(__package__).joinpath("ui", name).read_bytes()

    async def handle(call: Call) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Operation("GET", path, about, DIALECT, handle, is_probe=True)
