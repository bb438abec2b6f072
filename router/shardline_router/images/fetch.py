"""The files that images' URLs name. Only the operator's hosts are ever asked."""

import asyncio
import binascii
from collections.abc import Collection, Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from shardline_router.errors import InvalidRequest

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data(url: str) -> bytes:
    """Raises ValueError. The media type is not looked at: clients often give a wrong one."""
    head, _, data = url.partition(",")
    raw = unquote_to_bytes(data) if "%" in data else data.encode(errors="replace")
    if not head.lower().endswith(";base64"):
        return raw
    try:  # line ends are skipped. Some clients leave the padding out, or use URLs' alphabet
        return binascii.a2b_base64(raw.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
    except binascii.Error:
        raise ValueError("is not valid base64") from None


async def fetch_all(
    urls: Sequence[str], hosts: Collection[str], most_bytes: int, seconds: float
) -> dict[str, bytes]:
    """Together they may have `most_bytes`, and take `seconds`."""
    files: dict[str, bytes] = {}
    jar, headers = aiohttp.DummyCookieJar(), {"accept-encoding": "identity"}
    session = aiohttp.ClientSession(cookie_jar=jar, headers=headers, auto_decompress=False)
    try:
        async with session, asyncio.timeout(seconds):
            for url in urls:
                room = most_bytes - sum(map(len, files.values()))
                files[url] = await _fetch(session, URL(url), hosts, room)
    except TimeoutError:
        raise InvalidRequest(f"the images took over {seconds:g} s (--image-timeout)") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise InvalidRequest(f"an image could not be fetched: {type(error).__name__}") from None
    return files


async def _fetch(
    session: aiohttp.ClientSession, url: URL, hosts: Collection[str], room: int
) -> bytes:
    for _ in range(1 + _MOST_REDIRECTS):
        _check_host(url, hosts)
        async with session.get(url, allow_redirects=False) as reply:
            if reply.status in _REDIRECTS and "location" in reply.headers:
                url = url.join(URL(reply.headers["location"]))
                continue
            if reply.status != 200:
                raise InvalidRequest(f"an image could not be fetched: its host said {reply.status}")
            file = bytearray()
            async for chunk in reply.content.iter_any():
                file += chunk
                if len(file) > room:
                    raise InvalidRequest(
                        "the images are larger than a body may be (--payload-limit)"
                    )
            return bytes(file)
    raise InvalidRequest(f"an image's URL is redirected over {_MOST_REDIRECTS} times")


def _check_host(url: URL, hosts: Collection[str]) -> None:
    """A host that is listed with no port is allowed on its scheme's own."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise InvalidRequest("an image's URL must begin with data:, http:// or https://")
    names = [f"{url.host_subcomponent}:{url.port}"]
    names += [str(url.host_subcomponent)] if url.is_default_port() else []
    if not any(name in hosts for name in names):
        raise InvalidRequest(
            f"images may not be fetched from {names[-1][:100]} (--image-hosts). Send a data: URL"
        )
