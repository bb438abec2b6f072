"""Images by URL, from a mock on this machine."""

import asyncio
from base64 import b64encode, encodebytes, urlsafe_b64encode
from urllib.parse import quote

import pytest
from aiohttp import test_utils, web

from shardline_router.errors import InvalidRequest
from shardline_router.images.fetch import fetch_all, read_data

FILE = bytes(range(255, 0, -1)) + b"end!"


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{b64encode(FILE).decode()}",
        f"DATA:;BASE64,{encodebytes(FILE).decode()}",
        f"data:image/jpeg;base64,{urlsafe_b64encode(FILE).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(b64encode(FILE), safe='')}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=lambda url: "",
)
def test_data_urls_as_clients_write_them(url):
    assert read_data(url) == FILE


def fetched(path):
    """From an allowed host. Returns the file or the refusal, and what another host was asked."""
    strays = []

    async def allowed(request):
        if request.path == "/slow":
            await asyncio.Future()
        targets = {"/moved": "/file", "/loop": "/loop", "/away": other.make_url("/file")}
        if target := (targets | {"/local": "file:///etc/hostname"}).get(request.path):
            return web.Response(status=302, headers={"location": str(target)})
        bodies = {"/file": FILE, "/large": FILE * 9}
        return web.Response(
            body=bodies.get(request.path), status=200 if request.path in bodies else 404
        )

    async def stray(request):
        strays.append(request.path)
        return web.Response(body=FILE)

    async def run():
        async with own, other:
            url = str((other if path == "other" else own).make_url(f"/{path}"))
            seconds = 0.05 if path == "slow" else 60
            try:
                return (await fetch_all([url], [f"127.0.0.1:{own.port}"], 1000, seconds))[url]
            except InvalidRequest as error:
                return error.message

    own, other = test_utils.RawTestServer(allowed), test_utils.RawTestServer(stray)
    return asyncio.run(run()), strays


@pytest.mark.parametrize("path", ["file", "moved"])
def test_an_allowed_host_is_asked(path):
    assert fetched(path) == (FILE, [])


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("other", "(--image-hosts)"),
        ("away", "(--image-hosts)"),
        ("local", "must begin with data:"),
        ("loop", "redirected over 5 times"),
        ("large", "(--payload-limit)"),
        ("slow", "(--image-timeout)"),
        ("absent", "its host said 404"),
    ],
)
def test_what_is_refused_reaches_no_other_host(path, complaint):
    message, strays = fetched(path)
    assert (complaint in message, strays) == (True, [])


def test_a_model_of_text_says_so(server):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": [image]}])
    assert (reply.status_code, "this model takes only text" in reply.text) == (400, True)
    server.ok("/generate", inputs="![](data:,)")
