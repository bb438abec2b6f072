"""Uses all that the release offered to a pipeline's function."""

from shardline_router.errors import InvalidRequest
from shardline_router.inference.steps import Caller
from shardline_router.inference.tensors import Tensor, Tensors


async def repeat(inputs: Tensors, call: Caller) -> Tensors:
    text: Tensor = inputs["text"]
    if "" in text:
        raise InvalidRequest("the text is empty")
    if "defect" in text:
        raise KeyError("defect")
    return {"repeated": text * call.parameters.get("times", 1)}


async def measure(inputs: Tensors, call: Caller) -> dict[str, object]:
    assert isinstance(call, Caller)
    try:
        doubled = (await call("repeat", inputs, times=2))["repeated"]
    except InvalidRequest as error:
        raise InvalidRequest(f"caught: {error.message}", "text") from None
    return {"sizes": [[len(a), len(b)] for a, b in zip(inputs["text"], doubled, strict=True)]}
