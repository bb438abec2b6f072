"""Runs `shardline serve` as a child process that ends with this one."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from shardline._client import Client, connect
from shardline._errors import Error
from shardline_launcher import embedded
from shardline_launcher.processes.process import Child
from shardline_proto.flags import LogFlags

_STOP_SECONDS = 15.0


@asynccontextmanager
async def serving(flags: Sequence[str], api_key: str) -> AsyncIterator[Client]:
    """Other users of the machine can reach the port, so it needs a key."""
    job = partial(embedded.serve, [*flags, f"--api-key={api_key}"])
    launcher = await Child.spawn("launcher", os.environ)
    launcher.assign("launcher", job, LogFlags())
    url: asyncio.Future[str] = asyncio.Future()
    stopped = asyncio.create_task(_listen(launcher, url))
    try:
        await asyncio.wait([url, stopped], return_when=asyncio.FIRST_COMPLETED)
        if not url.done():
            raise Error(stopped.result())
        async with connect(url.result(), api_key, stopped=stopped) as client:
            yield client
    finally:
        launcher.channel.close()
        await asyncio.wait([asyncio.create_task(launcher.ending())], timeout=_STOP_SECONDS)
        await launcher.kill()


async def _listen(launcher: Child, url: asyncio.Future[str]) -> str:
    """Until the launcher exits. Return why it did."""
    failure = None
    while message := await launcher.channel.receive():
        if message.kind == "started":
            url.set_result(message.text)
        else:
            failure = message.text
    return failure or f"the engine {await launcher.ending() or 'has stopped'}"
