"""Puts a workload on any server that streams OpenAI's completions."""

import json
import random
import statistics
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from shardline_bench.workloads import Workload

_TIMEOUT = 600


class LoadError(Exception):
    """A server did not do the work that it was asked for, so its time means nothing."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    tokens_per_second: float
    first_token_seconds: float  # the median
    longest_pause_seconds: float  # between two chunks of one reply


def measure(url: str, workload: Workload) -> Measurement:
    """Prompts are new on every call, so nothing is served from an earlier call's cache."""
    rng = random.Random()
    model = json.loads(b"".join(fetch(f"{url}/v1/models")))["data"][0]["id"]
    warm_up = replace(workload, requests=1, prompt_tokens=8, prefix_tokens=0)
    _stream(url, model, 4, warm_up.prompts(rng)[0])

    prompts = workload.prompts(rng)
    began = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        replies = list(clients.map(partial(_stream, url, model, workload.reply_tokens), prompts))
    seconds = time.perf_counter() - began
    return Measurement(
        seconds,
        workload.counted_tokens / seconds,
        statistics.median(arrivals[0] for arrivals in replies),
        max((b - a for arrivals in replies for a, b in pairwise(arrivals)), default=0.0),
    )


def fetch(url: str, body: object = None) -> Iterator[bytes]:
    """The lines of a reply, as they arrive. A proxy would be timed too, so none is used."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_TIMEOUT) as reply:
            yield from reply
    except urllib.error.HTTPError as error:
        detail = error.read(300).decode(errors="replace")
        raise LoadError(f"{url} answered {error.code}: {detail}") from error
    except OSError as error:
        raise LoadError(f"{url} did not answer: {error}") from error


def _stream(url: str, model: str, reply_tokens: int, prompt: list[int]) -> list[float]:
    """The seconds from sending a request to each chunk of its reply."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": reply_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals, counts, sent = [], None, time.perf_counter()
    for line in fetch(f"{url}/v1/completions", body):
        field, _, value = line.partition(b":")
        if field != b"data" or value.strip() == b"[DONE]":
            continue
        chunk = json.loads(value)
        if "error" in chunk:
            raise LoadError(f"{url} failed in mid-stream: {chunk['error']}")
        if chunk.get("choices"):
            arrivals.append(time.perf_counter() - sent)
        if usage := chunk.get("usage"):
            counts = (usage["prompt_tokens"], usage["completion_tokens"])
    if counts != (len(prompt), reply_tokens) or not arrivals:
        raise LoadError(
            f"{url} was asked for {len(prompt)} tokens in and {reply_tokens} out, "
            f"but reports {counts or 'no usage'}"
        )
    return arrivals
