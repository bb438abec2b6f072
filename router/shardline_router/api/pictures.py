"""The images of one request: loaded once its body has shown their URLs, and put in its prompt."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

from shardline_checkpoint.images.vision import NO_EXTRA
from shardline_router.config import Limits
from shardline_router.errors import InvalidRequest
from shardline_router.request import ImageRun
from shardline_router.workers import LARGE_BYTES, stop_if_abandoned

if TYPE_CHECKING:
    from shardline_router.api.context import Context
    from shardline_router.images.placeholders import Picture, Placeholders


class NotLoaded(Exception):
    """A thread must not wait for the network. So it stops, and is run again with the images."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = urls


def placeholders_of(context: "Context", count: int, param: str) -> "Placeholders":
    """For a prompt with so many images. Raises InvalidRequest if it may not have them."""
    limit, placeholders = context.engine.limits.max_images, context.codec.placeholders
    if not context.model.vision:
        reason = "this model takes only text"
    elif placeholders is None:
        reason = NO_EXTRA
    elif count > limit:
        reason = f"a prompt may have {limit} (--max-images), and this one has {count}"
    elif not (reason := str(context.engine.facts.get("image_refusal") or "")):
        return placeholders
    raise InvalidRequest(f"`{param}` has an image, but {reason}", param)


async def load(context: "Context", urls: Sequence[str]) -> dict[str, "Picture"]:
    from shardline_router.images import fetch

    api, placeholders = context.api, context.codec.placeholders
    hosts = {host.strip().lower() for listed in api.image_hosts for host in listed.split(",")}
    remote = [url for url in dict.fromkeys(urls) if not fetch.is_data(url)]
    files: Mapping[str, bytes] = {}
    if remote:
        files = await fetch.fetch_all(remote, hosts, api.payload_limit, api.image_timeout)

    def read(url: str) -> "Picture":
        assert placeholders
        stop_if_abandoned()
        try:
            file = files[url] if url in files else fetch.read_data(url)
            return placeholders.read(file, context.engine.limits.max_image_pixels)
        except ValueError as error:
            raise InvalidRequest(f"image {urls.index(url) + 1} {error}") from None

    # A small file may have many pixels, so each takes its turn among the large bodies.
    return {
        url: await context.off_loop(partial(read, url), size=LARGE_BYTES + 1)
        for url in dict.fromkeys(urls)
    }


def expanded(prompt: str, marker: str, pictures: Sequence["Picture"], param: str) -> str:
    first, *others = prompt.split(marker)
    if len(others) != len(pictures):
        raise InvalidRequest(
            f"`{param}` has {len(pictures)} images, and its prompt {len(others)} of {marker}: the "
            "text may not hold that token, and the chat template must write one for each image",
            param,
        )
    return first + "".join(each.text + rest for each, rest in zip(pictures, others, strict=True))


def find_runs(
    ids: Sequence[int], image_id: int, pictures: Sequence["Picture"], limits: Limits
) -> tuple[ImageRun, ...]:
    groups = [(is_image, len(list(group))) for is_image, group in groupby(ids, image_id.__eq__)]
    ends = accumulate(length for _, length in groups)
    found = [
        range(end - n, end) for (is_image, n), end in zip(groups, ends, strict=True) if is_image
    ]
    wanted = [(each, *run) for each in pictures for run in enumerate(each.runs)]
    if [length for _, _, length in wanted] != list(map(len, found)):
        raise InvalidRequest("an image's tokens were cut by truncation, or the text holds others")
    if (longest := max(map(len, found))) > limits.image_cache_tokens:
        size = limits.image_cache_tokens
        raise InvalidRequest(f"an image has {longest} tokens, and --image-cache-tokens is {size}")
    return tuple(
        ImageRun(
            key=each.digest + index.to_bytes(2),
            file=each.file,
            index=index,
            places=places,
            width=each.width,
        )
        for (each, index, _), places in zip(wanted, found, strict=True)
    )
