"""Starts the router and the shards, keeps them running, and stops them."""

import asyncio
import logging
import os
import signal
import socket
from functools import partial
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.settings import Settings
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.fleet import Fleet
from shardline_launcher.processes.process import Child
from shardline_launcher.processes.router_job import run_router
from shardline_launcher.processes.spare import Spare

log = logging.getLogger(__name__)

ROUTER_EXIT_SECONDS = 5.0  # past the graceful timeout, for it to send its last errors


async def supervise(
    settings: Settings, listeners: list[socket.socket], folder: Path, spare: Spare
) -> None:
    """Return after a signal. Raises SetupError if the server stops for any other reason."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    fleet = Fleet(settings, folder, spare)
    config = fleet.settings.router(fleet.addresses)
    fds = [listener.fileno() for listener in listeners]
    job = partial(run_router, config, fds, folder)
    inherited = [*fds, settings.output.fd] if settings.output else fds
    router = await Child.spawn("router", os.environ)
    router.assign("router", job, settings.flags.logs, inherited)
    reload = partial(router.channel.send, Message("reload"))
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    log.info("Started router, process %d", router.pid)
    for listener in listeners:
        listener.close()
    shards = asyncio.create_task(fleet.run(router.channel.send))
    ending = asyncio.create_task(_obey_router(router, fleet))
    signalled = asyncio.create_task(signals.get())
    try:
        await asyncio.wait([shards, ending, signalled], return_when=asyncio.FIRST_COMPLETED)
        if shards.done():
            shards.result()
        if signalled.done():
            await _drain(router, ending, signals, config.api.graceful_termination_timeout)
        elif failure := ending.result():
            raise SetupError(failure)
    except SetupError as error:
        raise SetupError(fleet.in_source_terms(str(error))) from None
    finally:
        for task in (shards, ending, signalled):
            task.cancel()
        await router.kill()
        await asyncio.wait([shards])


async def _obey_router(router: Child, fleet: Fleet) -> str | None:
    """Until it exits. Return why it failed, if it did."""
    failure = None
    while message := await router.channel.receive():
        if message.kind == "failed":
            failure = message.text
        else:
            fleet.obey(message)
    ending = await router.ending()
    return failure or (ending and f"the router {ending}")


async def _drain(
    router: Child, ending: asyncio.Task[str | None], signals: asyncio.Queue[None], seconds: float
) -> None:
    log.info("Stopping. A second signal stops at once")
    router.terminate()
    again = asyncio.create_task(signals.get())
    patience = seconds + ROUTER_EXIT_SECONDS
    await asyncio.wait([ending, again], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    again.cancel()
    if ending.done() and (failure := ending.result()):
        log.warning("While stopping: %s", failure)
