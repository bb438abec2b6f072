"""Reranking, in the shape of Text Embeddings Inference or of Cohere, by the keys of the body."""

from collections.abc import Mapping

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.disconnect import CancelOnDisconnect
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.errors import GenerationError, InvalidRequest
from shardline_router.http.body import Fields, Integer, Items, Scheduling, validate
from shardline_router.http.wire import dump, json_response
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import MOST_ROWS


class Document(Fields):
    text: str = Field(description="What is scored.")


class RerankBody(Scheduling):
    model: str | None = Field(None, description="With one reranker, any name reaches it.")
    query: str = Field(description="What each text is scored against.")
    texts: Items[str] = Field(
        [], max_length=MOST_ROWS, description="What is ranked. The reply is then a list."
    )
    documents: Items[str | Document] = Field(
        [], max_length=MOST_ROWS, description="In place of `texts`. The reply then has `results`."
    )
    top_n: Integer | None = Field(None, ge=1, description="Return only the best this many.")
    return_text: bool = Field(False, description="Put each text beside its score.")
    return_documents: bool = Field(False, description="The same as `return_text`.")
    raw_scores: bool = Field(False, description="Logits, even if the checkpoint has a sigmoid.")
    truncate: bool = Field(True, description="Cut a pair that is too long, or else refuse it.")
    max_tokens_per_doc: Integer | None = Field(None, ge=1, description="Cut each text to this.")


def _reranks(model: Model) -> bool:
    return model.takes("query", "text") and model.gives_floats("score")


async def rerank(call: Call) -> ASGIApp:
    workers = call.registry.workers
    body = await workers.in_proportion(call.size, lambda: validate(RerankBody, call.data))
    model = call.registry.choose(body.model, "reranking", _reranks)
    if bool(body.texts) == bool(body.documents):
        raise InvalidRequest("give at least one text, in either `texts` or `documents`", "texts")
    texts = body.texts or [each if isinstance(each, str) else each.text for each in body.documents]
    # Only those not at their defaults, since a pipeline batches requests with equal parameters.
    options = {"truncate", "raw_scores", "max_tokens_per_doc"}
    parameters = body.model_dump(include=options, exclude_defaults=True)
    inference = Inference(call.trace, parameters, body.priority)

    async def answer(_: object) -> Response:
        outputs = await model.infer({"query": [body.query], "text": texts}, inference)
        scores = outputs["score"].ravel().tolist()
        if len(scores) != len(texts):
            raise GenerationError(f"{model.name} gave {len(scores)} scores for {len(texts)} texts")
        head = {
            "id": call.trace.id,
            "model": model.name,
            "usage": {"total_tokens": inference.prompt_tokens},
            "meta": {"tokens": {"input_tokens": inference.prompt_tokens}},
        }
        return json_response(
            await workers.in_proportion(call.size, lambda: _write(body, texts, scores, head))
        )

    return CancelOnDisconnect(DIALECT, call, answer)


def _write(
    body: RerankBody, texts: list[str], scores: list[float], head: Mapping[str, object]
) -> bytes:
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    score = "score" if body.texts else "relevance_score"
    results: list[dict[str, object]] = [{"index": index, score: scores[index]} for index in best]
    if body.return_text or body.return_documents:
        for result, index in zip(results, best, strict=True):
            text = {"text": texts[index]}
            result |= text if body.texts else {"document": text}
    return dump(results if body.texts else {**head, "results": results})


OPERATIONS = tuple(
    Operation("POST", path, "Rank texts by a query, best first", DIALECT, rerank, (RerankBody,))
    for path in ("/rerank", "/v1/rerank", "/v2/rerank")
)
