"""A generator as KServe and pipelines call it: texts in, texts out."""

from collections.abc import Mapping
from contextlib import ExitStack
from time import monotonic
from typing import Any

from pydantic import Field

from shardline_router.api.context import Context
from shardline_router.api.exchange import Reply
from shardline_router.api.openai.chat import ChatReply
from shardline_router.api.openai.completions import CompletionReply
from shardline_router.api.openai.schema import ChatBody, CommonBody, CompletionBody
from shardline_router.config import Limits
from shardline_router.engine.client import TokenStream
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import parse_json, validate
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import Tensors, conform, to_array
from shardline_router.signature import GENERATION, TEXT
from shardline_router.telemetry.request_trace import PIPELINE_STEP, RequestTrace
from shardline_router.workers import HEAVY_BYTES

# What TGI and Triton's backends call some of the options of /v1/completions.
_SYNONYMS = {"max_new_tokens": "max_tokens", "stop_words": "stop", "random_seed": "seed"}
_ONE_TEXT_ONLY = {"n": 1, "best_of": 1, "echo": False, "logprobs": None, "bad_words": ""}


class _Options(CommonBody):
    chat: bool = Field(False, description="The text is a user's message, for the chat template.")
    exclude_input_in_output: bool = True
    do_sample: bool = False


class TextToTextModel(Model):
    platform = "generation"
    signature = GENERATION

    def __init__(self, name: str, context: Context, statistics: Statistics) -> None:
        self.name = name
        self.statistics = statistics
        self.most_rows = context.api.max_client_batch_size
        self._context = context

    @property
    def limits(self) -> Limits:
        return self._context.engine.limits

    @property
    def unready_reason(self) -> str | None:
        return self._context.engine.unready_reason

    def card(self) -> dict[str, object]:
        older = {"max_input_length": self.limits.max_input_tokens}  # its name in TGI 2.0
        return {**super().card(), **older, **self._context.engine.facts}

    async def infer(self, inputs: Mapping[str, object], inference: Inference) -> Tensors:
        trace = inference.trace or RequestTrace(PIPELINE_STEP, arrived=inference.arrived)
        inference.model = self.name
        try:
            return await self._generate(inputs, inference, trace)
        finally:
            inference.ended = monotonic()
            inference.stages = trace.report and trace.report.progress.stages

    async def _generate(
        self, inputs: Mapping[str, object], inference: Inference, trace: RequestTrace
    ) -> Tensors:
        context = self._context
        with ExitStack() as stack:
            try:
                tensors = conform(inputs, self.signature.inputs)
                texts = tensors.pop("text_input").tolist()
                options, body = _read(texts, tensors, inference)
                sequences = body.sequences(context.api)
            except InvalidRequest:
                stack.enter_context(context.engine.reserve(1, trace))  # counts the failure
                raise
            generation = stack.enter_context(context.engine.reserve(sequences, trace))
            heavy = body.has_grammar or sum(map(len, texts)) > HEAVY_BYTES
            reply = await context.off_loop(lambda: _translate(body, context), heavy)
            generation.submit(reply.request)
            leads = [""] * len(texts) if options.exclude_input_in_output else texts
            return await _collect(generation, leads, inference, options.stream)


def _read(
    texts: list[str], tensors: Tensors, inference: Inference
) -> tuple[_Options, ChatBody | CompletionBody]:
    data = dict(inference.parameters)
    for name, tensor in tensors.items():
        if len(set(tensor.tolist())) > 1:
            raise InvalidRequest(f"`{name}` must be the same for every row", name)
        data[name] = tensor.item(0)
    data |= _packed(data.pop("sampling_parameters", {}))
    data = {_SYNONYMS.get(name, name): value for name, value in data.items()}
    for name, neutral in _ONE_TEXT_ONLY.items():
        if data.pop(name, None) not in (None, neutral, []):
            raise InvalidRequest(f"`{name}` is not supported here: use /v1/completions", name)
    data["priority"] = inference.priority
    options = validate(_Options, data)
    data = {"temperature": float(options.do_sample), **data, "stream": False}
    if not options.chat:
        return options, validate(CompletionBody, data | {"prompt": texts})
    if len(texts) > 1:
        raise InvalidRequest(f"`chat` takes one row of `text_input`. Given: {len(texts)}", "chat")
    return options, validate(ChatBody, data | {"messages": [{"role": "user", "content": texts[0]}]})


def _packed(value: object) -> dict[str, Any]:
    try:
        options = parse_json(value.encode()) if isinstance(value, str) else value
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InvalidRequest("`sampling_parameters` must hold a JSON object", "sampling_parameters")
    return options


def _translate(body: ChatBody | CompletionBody, context: Context) -> Reply:
    if isinstance(body, ChatBody):
        return ChatReply(body, context)
    return CompletionReply(body, context)


async def _collect(
    generation: TokenStream, leads: list[str], inference: Inference, streams: bool
) -> Tensors:
    """If it streams, each row's text goes to `on_part` as it grows, and the rest is returned."""
    pieces = [[lead] for lead in leads]

    def drain() -> Tensors:
        texts = ["".join(row) for row in pieces]
        for row in pieces:
            row.clear()
        return {"text_output": to_array(texts, TEXT, "text_output")}

    unfinished = len(leads)
    async for tokens in generation:
        for token in tokens:
            pieces[token.index].append(token.delta)
            unfinished -= bool(token.finish_reason)
        if streams and inference.on_part and unfinished and any(map(any, pieces)):
            await inference.on_part(drain())
    return drain()
