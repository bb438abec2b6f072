"""The live page, which reads the routes under /debug."""

from importlib.resources import files

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT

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


def _page_file(path: str, name: str, media_type: str, about: str) -> Operation:
    """It holds no data, so it needs no key: the page asks for one."""
    content = files(__package__).joinpath(name).read_bytes()

    async def handle(call: Call) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Operation("GET", path, about, DIALECT, handle, is_probe=True)


OPERATIONS = tuple(_page_file(*file) for file in _PAGE_FILES)
