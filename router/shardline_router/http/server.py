"""Runs the application on sockets that the launcher has bound."""

import asyncio
import socket
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn import Config
from uvicorn.server import ServerState

from shardline_router.config import ApiConfig
from shardline_router.http.connection import Connection, ConnectionLimiter
from shardline_router.http.wire import json_response

_IDLE_SECONDS = 75  # longer than a load balancer keeps a connection, so that it closes first
_BACKLOG = 4096
# libuv accepts one connection from each listener in a turn of the loop, and a busy turn takes
# milliseconds. With one listener, a flood would queue in the kernel, and probes behind it.
# More would cost a flood dearly: a connection wakes them all, and all but one find nothing.
_ACCEPTS_PER_TURN = 8
_POLL_SECONDS = 0.02


class HttpServer:
    """uvicorn's HTTP protocol, without its signal handlers and its polling loop."""

    def __init__(
        self,
        app: ASGIApp,
        config: ApiConfig,
        sockets: list[socket.socket],
        metrics_sockets: list[socket.socket],
    ) -> None:
        self._config = config
        self._sites = [(app, sockets), (_only_metrics(app), metrics_sockets)]
        self._state = ServerState()
        self._listeners: list[asyncio.Server] = []

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        for app, sockets in self._sites:
            connect = partial(
                Connection,
                self._config,
                ConnectionLimiter(self._config.max_connections),
                config=_uvicorn_config(app),
                server_state=self._state,
                app_state={},
            )
            for bound in sockets:
                for copy in (bound, *(bound.dup() for _ in range(_ACCEPTS_PER_TURN - 1))):
                    listener = await loop.create_server(connect, sock=copy, backlog=_BACKLOG)
                    self._listeners.append(listener)

    async def stop(self, timeout: float) -> None:  # noqa: ASYNC109
        """Stop listening, and let open replies finish for up to `timeout` seconds."""
        for listener in self._listeners:
            listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while self._state.connections and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        for connection in list(self._state.connections):
            connection.transport.abort()
        if self._state.tasks:  # each sees its client gone, and gives up its places
            await asyncio.wait(self._state.tasks, timeout=1)


def _uvicorn_config(app: ASGIApp) -> Config:
    config = Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may hold a key
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    config.load()
    return config


def _only_metrics(app: ASGIApp) -> ASGIApp:
    async def restricted(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = {"error": "this port serves only /metrics", "error_type": "not_found"}
        chosen = app if scope["path"] == "/metrics" else json_response(refusal, 404)
        await chosen(scope, receive, send)

    return restricted
