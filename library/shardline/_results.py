"""What the library returns, and how that is read from the replies of /v1."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, or a custom tool's input
    id: str
    index: int  # a streamed call comes in pieces, and only the first has the name and the id


@dataclass(frozen=True)
class Output:
    """One continuation of a prompt or, in a stream, the next piece of it."""

    text: str
    token_ids: list[int]  # with the end token, if the model gave one
    logprobs: list[float]  # one for each token
    top_logprobs: list[dict[int, float]]  # for each token: it and its alternatives, by id
    finish_reason: str | None  # stop, length or tool_calls; None in mid-stream
    reasoning: str
    tool_calls: list[ToolCall]
    index: int  # among the prompt's `n` outputs


@dataclass(frozen=True)
class Result(Output):
    """The answer to one prompt. It is its own first output."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None]  # if they were asked for; the first token has none
    outputs: list[Output] = field(repr=False)  # all `n`


def read_output(choice: Json) -> Output:
    message = choice.get("message") or choice.get("delta") or {}
    ids, table = choice["token_ids"], choice["logprobs"]
    if "content" in table:
        entries = ([entry, *entry["top_logprobs"]] for entry in table["content"])
        tops = [_by_id((each["token"], each["logprob"]) for each in entry) for entry in entries]
    else:
        tops = [_by_id(top.items()) for top in table["top_logprobs"]]
    return Output(
        text=choice.get("text") or message.get("content") or "",
        token_ids=ids,
        logprobs=[top[token_id] for token_id, top in zip(ids, tops, strict=True)],
        top_logprobs=tops,
        finish_reason=choice["finish_reason"],
        reasoning=message.get("reasoning", ""),
        tool_calls=[_call(*numbered) for numbered in enumerate(message.get("tool_calls", ()))],
        index=choice["index"],
    )


def read_result(reply: Json) -> Result:
    outputs = [read_output(choice) for choice in reply["choices"]]
    prompt = reply | reply["choices"][0]  # a chat reports its prompt once, and not in each choice
    ids, scores = prompt["prompt_token_ids"], prompt.get("prompt_logprobs", ())
    return Result(
        **vars(outputs[0]),
        prompt_token_ids=ids,
        prompt_logprobs=[top and top[str(ids[at])]["logprob"] for at, top in enumerate(scores)],
        outputs=outputs,
    )


def _by_id(logprobs: Iterable[tuple[str, float]]) -> dict[int, float]:
    return {int(token.removeprefix("token_id:")): logprob for token, logprob in logprobs}


def _call(place: int, call: Json) -> ToolCall:
    tool = call.get("function") or call["custom"]
    arguments = tool.get("arguments") or tool.get("input", "")
    return ToolCall(tool.get("name", ""), arguments, call.get("id", ""), call.get("index", place))
