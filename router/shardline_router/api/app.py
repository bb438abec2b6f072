"""Puts the dialects together into one ASGI application."""

from collections import defaultdict

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api import bridges
from shardline_router.api.admin import adapters, control, debug
from shardline_router.api.admin import routes as admin
from shardline_router.api.anthropic import routes as anthropic
from shardline_router.api.endpoint import Endpoint, Operation
from shardline_router.api.kserve import routes as kserve
from shardline_router.api.openai import embeddings
from shardline_router.api.openai import routes as openai
from shardline_router.api.openai.responses import routes as responses
from shardline_router.api.registry import ModelRegistry
from shardline_router.api.tei import predict, rerank
from shardline_router.api.tgi import routes as tgi
from shardline_router.api.ui import openapi
from shardline_router.api.ui import routes as ui
from shardline_router.http.wire import HttpError
from shardline_router.telemetry.journal import Journal

_DIALECTS = {"/v1/messages": anthropic.DIALECT, "/v1/": openai.DIALECT, "/v2/": kserve.DIALECT}


def create_app(registry: ModelRegistry, journal: Journal) -> ASGIApp:
    modules = (
        tgi,
        openai,
        anthropic,
        embeddings,
        rerank,
        predict,
        bridges,
        admin,
        adapters,
        control,
        kserve,
        ui,
    )
    served = [operation for module in modules for operation in module.OPERATIONS]
    served += responses.operations_for(registry.api)
    served += debug.operations_for(journal)
    served = [each for each in served if registry.api.admin_key or not each.needs_admin_key]
    by_path: defaultdict[str, list[Operation]] = defaultdict(list)
    for operation in [*served, *openapi.operations_for(served)]:
        by_path[operation.path].append(operation)
    routes = [Route(path, Endpoint(registry, group)) for path, group in by_path.items()]
    # A bare router: each layer of middleware would add a call to every streamed token.
    return CORSMiddleware(
        Router(routes, redirect_slashes=False, default=_not_found),
        allow_origins=registry.api.cors_allow_origin or ("*",),
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=("*",),
    )


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    owners = (dialect for start, dialect in _DIALECTS.items() if scope["path"].startswith(start))
    dialect = next(owners, tgi.DIALECT)
    error = HttpError(404, "not_found", "there is no such route; /docs lists them")
    await dialect.refusal(error)(scope, receive, send)
