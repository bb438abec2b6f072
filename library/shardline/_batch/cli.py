"""The command."""

import argparse
import asyncio
import logging
import os
import secrets
import sys
from contextlib import AbstractAsyncContextManager, aclosing
from itertools import islice
from pathlib import Path

from pydantic_core import from_json
from tqdm import tqdm

from shardline._batch.input_file import BadLine, InputFile, Line
from shardline._batch.output_file import OutputFile
from shardline._client import Client, connect
from shardline._errors import Error
from shardline._results import Json
from shardline._server import serving

log = logging.getLogger(__name__)

INTERRUPTED = 130


def main(words: list[str]) -> int:
    parser = _parser()
    arguments, flags = parser.parse_known_args(words)
    if arguments.url and flags:
        parser.error(f"{flags[0].partition('=')[0]} is not for a server that runs already (--url)")
    if not arguments.url and (arguments.concurrency or arguments.api_key):
        parser.error("--api-key and --concurrency need --url")
    requests = InputFile(arguments.input, arguments.options, arguments.chat)
    try:
        total = sum(1 for _ in requests.lines())
        with arguments.output.open("a+b") as file:
            results = OutputFile(file)
            results.resume(map(requests.result_id, requests.lines()))
            if results.written < total:
                asyncio.run(_run(_opening(arguments, flags), requests, results, total))
    except (Error, OSError) as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return INTERRUPTED
    succeeded = results.written - results.failed
    print(f"{arguments.output}: {succeeded} succeeded, {results.failed} failed", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardline batch",
        usage="%(prog)s INPUT OUTPUT [flags]",
        description="Answer a file of requests. Without --url it starts an engine of its own, "
        "and takes the flags of `shardline serve`, such as --model-id, after the two files.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", type=Path, help="OpenAI's batch lines, bodies or strings; in a .txt, plain lines")
    add("output", type=Path, help="OpenAI's batch results. If it exists, the batch is resumed")
    add("--options", type=json_object, default={}, help="JSON: fields for requests that lack them")
    add("--chat", action="store_true", help="Send a plain prompt as a message from the user")
    add("--url", help="A running server")
    add("--api-key", help="Its key; by default API_KEY")
    add("--concurrency", type=count, help="Sequences sent to it at once; by default its limit")
    return parser


def json_object(text: str) -> Json:
    if not isinstance(value := from_json(text, allow_inf_nan=False), dict):
        raise ValueError
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError
    return value


def _opening(
    arguments: argparse.Namespace, flags: list[str]
) -> AbstractAsyncContextManager[Client]:
    if not arguments.url:
        return serving(flags, secrets.token_urlsafe())
    url = arguments.url if "://" in arguments.url else f"http://{arguments.url}"
    key = arguments.api_key or os.environ.get("API_KEY")
    return connect(url.rstrip("/").removesuffix("/v1"), key, arguments.concurrency)


async def _run(
    opening: AbstractAsyncContextManager[Client],
    requests: InputFile,
    results: OutputFile,
    total: int,
) -> None:
    async def answer(line: Line) -> Json:
        result = await _answer(client, requests, line)
        bar.update()
        return result

    lines = islice(requests.lines(), results.written, None)
    interval = 0.1 if sys.stderr.isatty() else 10  # seconds; a log keeps every update
    async with opening as client, aclosing(client.in_order(answer, lines)) as answers:
        with tqdm(total=total, initial=results.written, unit="line", mininterval=interval) as bar:
            async for result in answers:
                results.write(result)


async def _answer(client: Client, requests: InputFile, line: Line) -> Json:
    failure: str | None
    try:
        custom_id, path, body = requests.request(line)
    except BadLine as bad:
        custom_id, response, code, failure = bad.custom_id, None, "invalid_line", str(bad)
    else:
        reply = await client.post(path, body)
        if reply.status == 401:  # no fault of this line's, so it must not be settled
            raise Error(reply.failure)
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        code, failure = "request_failed", reply.failure
    error = failure and {"code": code, "message": failure, "line": line.number}
    result = {"id": requests.result_id(line), "custom_id": custom_id}
    return result | {"response": response, "error": error}
