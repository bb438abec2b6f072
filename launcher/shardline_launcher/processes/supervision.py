"""Starts the router and the shards, keeps them running, and stops them."""

import asyncio
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import download_weights
from shardline_launcher.config.settings import Settings
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.held import HeldCheckpoint
from shardline_launcher.processes.preflight import preflight
from shardline_launcher.processes.process import Child
from shardline_launcher.processes.replica import ReplicaProcesses
from shardline_launcher.processes.router_job import run_router

log = logging.getLogger(__name__)

ROUTER_EXIT_SECONDS = 5.0  # past the graceful timeout, for it to send its last errors


async def supervise(settings: Settings, listeners: list[socket.socket], folder: Path) -> None:
    """Return after a signal. Raises SetupError if the server stops for any other reason."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    settings, held = _hold(settings, folder)
    replicas: list[ReplicaProcesses] = []
    addresses = {}
    for name, model in settings.models.items():
        own = range(model.placement.replicas)
        group = [
            ReplicaProcesses(len(replicas) + nth, settings, name, nth, folder, held[name])
            for nth in own
        ]
        addresses[name] = tuple(replica.addresses for replica in group)
        replicas += group
    config = settings.router(addresses)
    fds = [listener.fileno() for listener in listeners]
    job = partial(run_router, config, fds, folder)
    inherited = [*fds, settings.output.fd] if settings.output else fds
    router = await Child.start("router", job, settings.flags.logs, os.environ, inherited)
    reload = partial(router.channel.send, Message("reload"))
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    log.info("Started router, process %d", router.pid)
    for listener in listeners:
        listener.close()
    shards = asyncio.create_task(_run_shards(settings, held, replicas, router))
    ending = asyncio.create_task(_obey_router(router, replicas))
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
        message = str(error)
        for checkpoint in held.values():
            message = checkpoint.in_source_terms(message)
        raise SetupError(message) from None
    finally:
        for task in (shards, ending, signalled):
            task.cancel()
        await router.kill()
        await asyncio.wait([shards])


def _hold(settings: Settings, folder: Path) -> tuple[Settings, dict[str, HeldCheckpoint]]:
    """From here on, every process reads the files as they are now."""
    held, models = {}, {}
    for index, (name, model) in enumerate(settings.models.items()):
        held[name] = HeldCheckpoint(model.checkpoint.folder, folder / f"model.{index}.d")
        held[name].copy_small_files()
        if not model.checkpoint.missing_files():
            held[name].hold_weights()
        models[name] = model.reading(held[name].folder)
    return replace(settings, models=models), held


async def _run_shards(
    settings: Settings,
    held: dict[str, HeldCheckpoint],
    replicas: list[ReplicaProcesses],
    router: Child,
) -> None:
    for model in settings.models.values():
        await preflight(model)
    # Not the loop's own executor, which it waits for: a signal need not wait for a download.
    loop, downloader = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    for name, model in settings.models.items():
        await loop.run_in_executor(downloader, download_weights, model.checkpoint)
        held[name].hold_weights()
    async with asyncio.TaskGroup() as tasks:
        for replica in replicas:
            tasks.create_task(replica.run(router.channel.send))
        await asyncio.Future()  # also when there are only pipelines


async def _obey_router(router: Child, replicas: list[ReplicaProcesses]) -> str | None:
    """Until it exits. Return why it failed, if it did."""
    failure = None
    while message := await router.channel.receive():
        if message.kind in ("kill", "restart"):
            replicas[message.replica].kill(restart=message.kind == "restart")
        else:
            failure = message.text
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
