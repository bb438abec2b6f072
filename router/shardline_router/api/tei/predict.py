"""POST /predict, in the shape of Text Embeddings Inference."""

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.disconnect import CancelOnDisconnect
from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Items, Scheduling, validate
from shardline_router.http.wire import dump, json_response
from shardline_router.inference.encoder import Encoder
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference


class PredictBody(Scheduling):
    model: str | None = Field(None, description="With one classifier, any name reaches it.")
    inputs: str | Items[str] | Items[Items[str]] = Field(
        description="A text, a list of one text or of a pair, or a list of such lists."
    )
    raw_scores: bool = Field(False, description="Logits, without the softmax or the sigmoid.")
    truncate: bool = Field(True, description="Cut a text that is too long, or else refuse it.")
    truncation_direction: str = Field(
        "right", pattern="^[Rr]ight$", description="Only the tokenizer's own side is supported."
    )


def _labels(model: Model) -> tuple[str, ...]:
    return model.config.labels if isinstance(model, Encoder) else ()


async def predict(call: Call) -> ASGIApp:
    workers = call.registry.workers
    body = await workers.in_proportion(call.size, lambda: validate(PredictBody, call.data))
    model = call.registry.choose(body.model, "classification", lambda each: bool(_labels(each)))
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    batch = [each for each in given if isinstance(each, list)]
    rows = batch or [[each for each in given if isinstance(each, str)]]
    if any(len(row) not in (1, 2) for row in rows):
        raise InvalidRequest('a row is one text or a pair. A batch is [["a"], ["b"]]', "inputs")
    inputs = {"text": [row[0] for row in rows], "text_pair": ["".join(row[1:]) for row in rows]}
    parameters = body.model_dump(include={"truncate", "raw_scores"})
    inference = Inference(call.trace, parameters, body.priority)

    def write(scores: list[list[float]]) -> bytes:
        ranked = [sorted(zip(row, _labels(model), strict=True), reverse=True) for row in scores]
        lists = [[{"score": score, "label": label} for score, label in row] for row in ranked]
        return dump(lists if batch else lists[0])

    async def answer(_: object) -> Response:
        scores = (await model.infer(inputs, inference))["scores"]
        reply = await workers.in_proportion(32 * scores.size, lambda: write(scores.tolist()))
        return json_response(reply)

    return CancelOnDisconnect(DIALECT, call, answer)


OPERATIONS = (Operation("POST", "/predict", "Classify texts", DIALECT, predict, (PredictBody,)),)
