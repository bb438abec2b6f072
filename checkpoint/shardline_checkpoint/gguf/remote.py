"""Reads parts of a file on the Hub, so that its head is known before its download."""

from functools import partial

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from shardline_checkpoint.gguf.header import Source

_TIMEOUT = 30  # seconds
_PARTIAL_CONTENT = 206


def on_the_hub(repository: str, commit: str, name: str) -> Source:
    url = hub.hf_hub_url(repository, name, revision=commit)
    size = hub.get_hf_file_metadata(url, timeout=_TIMEOUT).size
    if size is None:
        raise ConnectionError(f"the Hub gave no size for {name}")
    return Source(f"{repository}/{name}", size, partial(_read, url))


def _read(url: str, span: range) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}"}
    with hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range, and send the file from its start.
        at, data = span.start if response.status_code == _PARTIAL_CONTENT else 0, bytearray()
        for chunk in response.iter_bytes():
            data += chunk[max(span.start - at, 0) : span.stop - at]
            if (at := at + len(chunk)) >= span.stop:
                return bytes(data)
    raise ConnectionError(f"{url} ended early")
