"""What one awkward request costs the streams beside it.

    python -m shardline_bench.neighbours http://127.0.0.1:3000

Four plain streams run beside a fifth client. First that client generates, with and without a
grammar in turn. Then it sends requests that are expensive to read, tokenise or compile.
"""

import argparse
import json
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlsplit

Body = dict[str, object]

STREAMS = 4
TOKENS = 96
PLAIN: Body = {"prompt": "People:", "max_tokens": TOKENS, "seed": 0, "ignore_eos": True}
PERSON = {
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}


def constrained(schema: object) -> Body:
    return PLAIN | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def new_large_schema() -> Body:
    names = [secrets.token_hex(4) for _ in range(1000)]  # new, so that no cache has it
    return constrained({"properties": {name: {"pattern": "^[a-z]+$"} for name in names}})


HEAVY: dict[str, Callable[[], Body]] = {
    "nothing": dict,
    "1.9 MB of text": lambda: {"prompt": "many words " * 170_000},
    "600,000 token ids": lambda: {"prompt": [7] * 600_000},
    "a schema of 1,000 properties": lambda: new_large_schema() | {"max_tokens": 1},
}


def arrivals(url: str, content: bytes) -> list[float]:
    """When each event of a completion came. A refusal has none."""
    link = HTTPConnection(urlsplit(url).netloc, timeout=600)
    link.request("POST", "/v1/completions", content)
    times = [time.perf_counter() for line in link.getresponse() if line.startswith(b"data: {")]
    link.close()
    return times


def gaps_beside(url: str, body: Body) -> list[float]:
    """The seconds between the plain streams' tokens while `body` is served."""
    plain, other = (json.dumps(b | {"stream": True}).encode() for b in (PLAIN, body))
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(arrivals, url, plain) for _ in range(STREAMS)]
        time.sleep(0.2)  # they are decoding by now
        served = len(arrivals(url, other))
    if body.get("max_tokens", served) != served:
        raise SystemExit(f"the fifth client got {served} of its {body['max_tokens']} tokens")
    return [b - a for stream in streams for a, b in pairwise(stream.result())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    url, people = options.url, constrained({"type": "array", "items": PERSON, "minItems": TOKENS})

    gaps_beside(url, people)  # warms up the server and compiles the grammar
    ratios = [
        sum(gaps_beside(url, people)) / sum(gaps_beside(url, PLAIN)) for _ in range(options.rounds)
    ]
    print(
        f"time of the streams beside a grammar / beside a plain request: "
        f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    )
    for name, make in HEAVY.items():
        gaps = gaps_beside(url, make())
        usual, longest = 1000 * statistics.median(gaps), 1000 * max(gaps)
        print(f"beside {name}: median gap {usual:.0f} ms, longest {longest:.0f} ms")


if __name__ == "__main__":
    main()
