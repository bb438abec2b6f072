"""Puts the dialects together into one ASGI application."""

import asyncio
from collections import defaultdict

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api import bridges, debug, docs, operations
from shardline_router.api.context import Context
from shardline_router.api.endpoint import Endpoint, Operation
from shardline_router.api.openai import routes as openai
from shardline_router.api.tgi import routes as tgi
from shardline_router.api.wire import HttpError
from shardline_router.config import RouterConfig
from shardline_router.service import Service
from shardline_router.telemetry.journal import Journal
from shardline_router.text.codec import Codec


def create_app(
    config: RouterConfig,
    service: Service,
    codec: "asyncio.Future[Codec]",
    journal: Journal | None = None,
) -> ASGIApp:
    context = Context(config, service, codec)
    served = [*tgi.OPERATIONS, *openai.OPERATIONS, *bridges.OPERATIONS, *operations.OPERATIONS]
    served += debug.operations_for(journal or Journal())
    by_path: defaultdict[str, list[Operation]] = defaultdict(list)
    for operation in [*served, *docs.operations_for(served)]:
        by_path[operation.path].append(operation)
    routes = [Route(path, Endpoint(context, group)) for path, group in by_path.items()]
    # A bare router: each layer of middleware would add a call to every streamed token.
    return CORSMiddleware(
        Router(routes, redirect_slashes=False, default=_not_found),
        allow_origins=config.api.cors_allow_origin or ("*",),
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("*",),
    )


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    dialect = openai.DIALECT if scope["path"].startswith("/v1/") else tgi.DIALECT
    error = HttpError(404, "not_found", "there is no such route; /docs lists them")
    await dialect.refusal(error)(scope, receive, send)
