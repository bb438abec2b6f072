"""The life of the router process."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from shardline_router.api.app import create_app
from shardline_router.catalog import Catalog
from shardline_router.config import RouterConfig
from shardline_router.engine.lifecycle import drain
from shardline_router.errors import CannotServe
from shardline_router.http.server import HttpServer
from shardline_router.reloads import Reloads
from shardline_router.telemetry.journal import Journal
from shardline_router.text.tokenizer import prepare_process
from shardline_router.transport.link import Supervisor

log = logging.getLogger(__name__)

LAST_REPLIES_SECONDS = 2.0  # for replies that are complete, or have failed, to reach their clients


async def serve(
    config: RouterConfig,
    supervisors: Sequence[Supervisor],
    sockets: list[socket.socket],
    metrics_sockets: list[socket.socket],
    reload: asyncio.Event,
    on_draining: Callable[[], None] = lambda: None,
) -> None:
    """Return after SIGTERM or SIGINT, once drained. Raises CannotServe. SIGHUP sets `reload`."""
    prepare_process()
    sys.setswitchinterval(0.001)  # so that a thread which validates soon yields to the streams
    gc.set_threshold(2000)  # a step's tokens alone would pass the default, and are soon freed
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    journal = Journal(config.api.otlp_endpoint, config.api.otlp_service_name)
    catalog = Catalog(config, supervisors, journal)
    http = HttpServer(create_app(catalog.registry, journal), config.api, sockets, metrics_sockets)
    stops: list[Callable[[float], Awaitable[None]]] = [http.stop]
    await http.start()
    if config.grpc_address:
        from shardline_router.api.kserve.grpc_server import GrpcServer

        await (grpc := GrpcServer(catalog.registry)).start(config.grpc_address)
        stops.append(grpc.stop)
    reason, deadline = "it is shutting down", 0.0
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(catalog.run())]
            if config.source:
                running.append(tasks.create_task(Reloads(catalog, config.source).run(reload)))
            await stopping.wait()
            on_draining()
            catalog.resume()
            log.info("Draining, for up to %g s", config.api.graceful_termination_timeout)
            deadline = monotonic() + config.api.graceful_termination_timeout
            with suppress(TimeoutError):
                async with asyncio.timeout(config.api.graceful_termination_timeout):
                    await drain(catalog.lifecycles)
            for task in running:
                task.cancel()
    except ExceptionGroup as errors:
        error = _first(errors)
        reason = str(error) if isinstance(error, CannotServe) else "the router has failed"
        raise error from None
    finally:
        for lifecycle in catalog.lifecycles:
            lifecycle.close(reason)
        seconds = max(deadline - monotonic(), LAST_REPLIES_SECONDS)
        try:
            await asyncio.gather(*(stop(seconds) for stop in stops))
        finally:
            await journal.close()


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
