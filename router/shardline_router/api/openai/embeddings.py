"""POST /v1/embeddings."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.context import check_limit, refuse_if
from shardline_router.api.disconnect import CancelOnDisconnect
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.openai.routes import DIALECT
from shardline_router.errors import GenerationError, InvalidRequest
from shardline_router.http.body import Integer, Items, Scheduling, validate
from shardline_router.http.wire import dump, json_response
from shardline_router.inference.encoder import Encoder
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import MOST_ROWS, Tensor


class EmbeddingBody(Scheduling):
    model: str | None = Field(None, description="With one embedding model, any name reaches it.")
    input: str | Items[str] | Items[Integer] | Items[Items[Integer]] = Field(
        description="A text or its token ids, or a list of either."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="base64 holds little-endian float32."
    )
    dimensions: Integer | None = Field(None, ge=1, description="Keep this many, at the same norm.")
    truncate: bool = Field(True, description="Cut a text that is too long, or else refuse it.")

    @property
    def rows(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return [self.input] if is_one else list(self.input)


def _embeds(model: Model) -> bool:
    return model.takes("text") and model.gives_floats("embedding")


async def embeddings(call: Call) -> ASGIApp:
    workers = call.registry.workers
    body = await workers.in_proportion(call.size, lambda: validate(EmbeddingBody, call.data))
    model, rows = call.registry.choose(body.model, "embedding", _embeds), body.rows
    refuse_if(not rows, "input", "cannot be empty")
    check_limit("input", len(rows), MOST_ROWS, "rows in a request")
    if body.dimensions and isinstance(model, Encoder):  # before the work, where the width is known
        (width,) = model.signature.outputs["embedding"].dims
        check_limit("dimensions", body.dimensions, width, "the model's width")
    inference = Inference(call.trace, {} if body.truncate else {"truncate": False}, body.priority)

    async def answer(_: object) -> Response:
        if isinstance(rows[0], str):
            outputs = await model.infer({"text": rows}, inference)
        elif isinstance(model, Encoder):
            outputs = await model.infer_ids(rows, inference)
        else:
            raise InvalidRequest(f"`input` must be text, since {model.name} is a pipeline", "input")
        vectors, tokens = outputs["embedding"], inference.prompt_tokens
        if len(vectors) != len(rows):
            raise GenerationError(f"{model.name} gave {len(vectors)} rows for {len(rows)} texts")
        checkpoint = call.registry.checkpoints.get(model.name)
        head = {
            "object": "list",
            "model": checkpoint.name if checkpoint else model.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return json_response(
            await workers.in_proportion(vectors.nbytes, lambda: _write(head, vectors, body))
        )

    return CancelOnDisconnect(DIALECT, call, answer)


def _write(head: Mapping[str, object], vectors: Tensor, body: EmbeddingBody) -> bytes:
    """A row at a time, since one long call would keep the event loop from the interpreter."""
    vectors = vectors.reshape(len(vectors), -1)
    if body.dimensions:
        vectors = _shortened(vectors, body.dimensions)
    packs = body.encoding_format == "base64"
    entries = (
        dump({"object": "embedding", "index": index, "embedding": _values(vector, packs)})
        for index, vector in enumerate(vectors)
    )
    return b'%b,"data":[%b]}' % (dump(head)[:-1], b",".join(entries))


def _values(vector: Tensor, packs: bool) -> object:
    return b64encode(vector.astype("<f4").tobytes()) if packs else vector.tolist()


def _shortened(vectors: Tensor, dimensions: int) -> Tensor:
    check_limit("dimensions", dimensions, vectors.shape[1], "the model's width")
    kept = vectors[:, :dimensions]
    before, after = ((x * x).sum(1, keepdims=True) ** 0.5 for x in (vectors, kept))
    shortened: Tensor = kept * (before / after.clip(min=1e-12))
    return shortened


OPERATIONS = (
    Operation("POST", "/v1/embeddings", "Embed texts", DIALECT, embeddings, (EmbeddingBody,)),
)
