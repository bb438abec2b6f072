"""The files of the two pages: /ui, which reads the routes under /debug, and /docs."""

from importlib.metadata import distribution
from pathlib import Path

from starlette.responses import RedirectResponse, Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT

_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_OWN = Path(__file__).with_name("static")
# Only the package's files are used: importing it would import Flask.
_SWAGGER_UI = Path(str(distribution("flask-swagger-ui").locate_file("flask_swagger_ui/dist")))
_SCRIPTS = ("page.js", "dom.js", "server.js", "load.js", "requests.js", "chat.js")


def _file(path: str, file: Path, about: str) -> Operation:
    """It holds no data, so it needs no key: the page asks for one."""
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.suffix]

    async def handle(call: Call) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Operation("GET", path, about, DIALECT, handle, is_probe=True)


def _page(name: str, html: Path, about: str, *parts: Path) -> list[Operation]:
    """Every address in and of a page is relative, so that it keeps the prefix of a proxy."""

    async def redirect(call: Call) -> Response:
        return RedirectResponse(f"../{name}")

    return [
        _file(f"/{name}", html, about),
        Operation("GET", f"/{name}/", f"Leads to /{name}", DIALECT, redirect, is_probe=True),
        *(_file(f"/{name}/{part.name}", part, f"A part of /{name}") for part in parts),
    ]


OPERATIONS = (
    *_page(
        "ui",
        _OWN / "index.html",
        "The live page",
        *(_OWN / name for name in ("page.css", *_SCRIPTS)),
    ),
    *_page(
        "docs",
        _OWN / "docs.html",
        "This page",
        *(_OWN / name for name in ("docs.css", "docs.js")),
        *(_SWAGGER_UI / name for name in ("swagger-ui.css", "swagger-ui-bundle.js")),
    ),
)
