"""OpenAI's routes and the shape of its errors."""

from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.exchange import generating
from shardline_router.api.openai.chat import ChatReply
from shardline_router.api.openai.completions import CompletionReply
from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.registry import ModelRegistry
from shardline_router.errors import (
    ContextTooLong,
    InvalidRequest,
    Overloaded,
    PreviousResponseNotFound,
    RequestError,
    Unavailable,
)
from shardline_router.http.wire import Dialect, HttpError, json_response


def _describe(error: RequestError) -> tuple[int, object]:
    # The client retries a 5xx, and a failed generation would fail again: hence 424, as in TGI.
    status, kind, code, message = 424, "server_error", error.kind, error.message
    match error:
        case HttpError():
            status, kind = error.status, "invalid_request_error" if error.status < 500 else kind
        case ContextTooLong():  # LiteLLM knows this error by its first words
            status, kind, code = 400, "invalid_request_error", "context_length_exceeded"
            message = f"This model's maximum context length is exceeded: {message}"
        case PreviousResponseNotFound():  # at this code, clients send the whole conversation
            status, kind, code = 400, "invalid_request_error", "previous_response_not_found"
        case InvalidRequest():
            status, kind = 400, "invalid_request_error"
        case Overloaded():
            status, kind = 429, "rate_limit_error"
        case Unavailable():
            status = 503
    return status, {"error": {"message": message, "type": kind, "param": error.param, "code": code}}


DIALECT = Dialect(_describe, end_of_stream=b"data: [DONE]\n\n")


def _model_card(registry: ModelRegistry, name: str) -> dict[str, object]:
    checkpoint, card = registry.checkpoints.get(name), registry.models[name].card()
    public_name = checkpoint.name if checkpoint else name
    return {
        "id": public_name,
        "object": "model",
        "created": 0,
        "owned_by": checkpoint.id if checkpoint else "shardline",
        "max_model_len": card.get("max_total_tokens") or card.get("max_input_tokens"),
        # Anthropic's clients read the same routes, and need these.
        "type": "model",
        "display_name": public_name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": card.get("max_input_tokens"),
    }


def _cards(registry: ModelRegistry, name: str) -> list[dict[str, object]]:
    """One for each of a model's served names, and for each of its adapters."""
    card, checkpoint = _model_card(registry, name), registry.checkpoints.get(name)
    names = dict.fromkeys([card["id"], *(checkpoint.served_model_alias if checkpoint else ())])
    context = registry.contexts.get(name)
    adapters = context.adapters.sources() if context and context.adapters else {}
    return [card | {"id": each} for each in names] + [
        card | {"id": each, "display_name": each, "parent": card["id"], "root": source}
        for each, source in adapters.items()
    ]


async def models(call: Call) -> Response:
    """Generators come first, since some clients take the first for their chat."""
    names = dict.fromkeys([*call.registry.contexts, *call.registry.models])
    cards = [card for name in names for card in _cards(call.registry, name)]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards, **page})


async def model(call: Call) -> Response:
    name = call.http.path_params["model"]
    base = call.registry.base_of(name)
    owners = (key for key, context in call.registry.contexts.items() if context is base)
    cards = _cards(call.registry, next(owners, None) or call.registry.find(name).name)
    return json_response(next((card for card in cards if card["id"] == name), cards[0]))


chat = generating(DIALECT, ChatBody, ChatReply)
completions = generating(DIALECT, CompletionBody, CompletionReply)

OPERATIONS = (
    Operation("POST", "/v1/chat/completions", "Answer a conversation", DIALECT, chat, (ChatBody,)),
    Operation("POST", "/v1/completions", "Continue text", DIALECT, completions, (CompletionBody,)),
    Operation("GET", "/v1/models", "The served models", DIALECT, models),
    Operation("GET", "/v1/models/{model:path}", "One served model", DIALECT, model),
)
