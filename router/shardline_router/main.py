"""The life of the router process."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from shardline_router.api.app import create_app
from shardline_router.api.server import HttpServer
from shardline_router.config import RouterConfig
from shardline_router.engine import CannotServe
from shardline_router.generator import Generator
from shardline_router.shard_link import Supervisor
from shardline_router.telemetry.journal import Journal
from shardline_router.text.codec import Codec, prepare_process

log = logging.getLogger(__name__)

LAST_REPLIES_SECONDS = 2.0  # for replies that are complete, or have failed, to reach their clients


async def serve(
    config: RouterConfig,
    supervisors: Sequence[Supervisor],
    sockets: list[socket.socket],
    metrics_sockets: list[socket.socket],
) -> None:
    """Return after SIGTERM or SIGINT, once drained. Raises CannotServe."""
    prepare_process()
    sys.setswitchinterval(0.001)  # so that a thread which validates soon yields to the streams
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    journal = Journal.open(config.otlp_endpoint, config.otlp_service_name)
    generator = Generator(
        config.limits, config.engine, config.shard_addresses, config.model.name, journal
    )
    codec = asyncio.create_task(_load_codec(config))
    app = create_app(config, generator, codec, journal)
    http = HttpServer(app, config.api, sockets, metrics_sockets)
    await http.start()
    reason, deadline = "it is shutting down", 0.0
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(generator.run(supervisors, codec))
            await stopping.wait()
            log.info("Draining, for up to %g s", config.graceful_termination_timeout)
            deadline = monotonic() + config.graceful_termination_timeout
            with suppress(TimeoutError):
                async with asyncio.timeout(config.graceful_termination_timeout):
                    await generator.dispatcher.drain()
            running.cancel()
    except ExceptionGroup as errors:
        error = _first(errors)
        reason = str(error) if isinstance(error, CannotServe) else "the router has failed"
        raise error from None
    finally:
        generator.dispatcher.close(reason)
        await http.stop(max(deadline - monotonic(), LAST_REPLIES_SECONDS))
        await asyncio.to_thread(journal.close)


async def _load_codec(config: RouterConfig) -> Codec:
    try:
        codec = await asyncio.to_thread(Codec.load, config.model)
    except Exception as error:
        raise CannotServe(f"the tokenizer of {config.model.id} did not load: {error}") from error
    gc.freeze()  # or every full collection would walk the imported libraries, and pause streams
    return codec


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
