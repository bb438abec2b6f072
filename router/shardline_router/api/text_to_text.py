"""A generator as KServe and pipelines call it: texts in, texts out."""

from collections.abc import Mapping
from contextlib import ExitStack
from time import monotonic
from typing import Any

from shardline_router.api.adapters import BASE_NAMES
from shardline_router.api.chat_options import ChatOptions
from shardline_router.api.context import Context, check_limit, refuse_if
from shardline_router.api.options import GenerationOptions
from shardline_router.api.sampling_defaults import without_defaults
from shardline_router.config import Limits
from shardline_router.engine.client import TokenStream
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import parse_json, validate
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import Tensors, conform, to_array
from shardline_router.request import Request
from shardline_router.signature import GENERATION, TEXT
from shardline_router.telemetry.request_trace import PIPELINE_STEP, RequestTrace

# What TGI and Triton's backends call some of the options of /v1/completions.
_SYNONYMS = {"max_new_tokens": "max_tokens", "stop_words": "stop", "random_seed": "seed"}
_ONE_TEXT_ONLY = {
    "n": 1,
    "n_cmpl": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": None,
    "bad_words": "",
}


class _Options(GenerationOptions):
    chat: bool = False  # the text is a user's message, for the chat template
    exclude_input_in_output: bool = True
    do_sample: bool = False
    adapter_id: str | None = None


class _CompletionOptions(GenerationOptions):
    add_special_tokens: bool = True
    suffix: str = ""


class TextToTextModel(Model):
    platform = "generation"
    signature = GENERATION

    def __init__(self, name: str, context: Context, statistics: Statistics) -> None:
        self.name = name
        self.statistics = statistics
        self._context = context

    @property
    def most_rows(self) -> int:
        return self._context.api.max_client_batch_size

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
        trace = inference.trace or RequestTrace(
            PIPELINE_STEP, {}, inference.identity, inference.arrived
        )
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
                mode, options = _read(len(texts), tensors, inference)
                check_limit("prompt", len(texts), self.most_rows, "--max-client-batch-size")
                if (adapter := mode.adapter_id) and adapter not in BASE_NAMES:
                    context = context.with_adapter(adapter)
            except InvalidRequest:
                stack.enter_context(context.engine.reserve(1, trace))  # counts the failure
                raise
            generation = stack.enter_context(context.engine.reserve(len(texts), trace))
            request = await context.off_loop(
                lambda: _translate(texts, options, context),
                options.has_grammar,
                sum(map(len, texts)),
            )
            generation.submit(request)
            leads = [""] * len(texts) if mode.exclude_input_in_output else texts
            return await _collect(generation, leads, inference, mode.stream)


def _read(
    rows: int, tensors: Tensors, inference: Inference
) -> tuple[_Options, ChatOptions | _CompletionOptions]:
    data = dict(inference.parameters)
    for name, tensor in tensors.items():
        refuse_if(len(set(tensor.tolist())) > 1, name, "must be the same for every row")
        data[name] = tensor.item(0)
    data |= _packed(data.pop("sampling_parameters", {}))
    data = {_SYNONYMS.get(name, name): value for name, value in data.items()}
    for name, neutral in _ONE_TEXT_ONLY.items():
        is_set = data.pop(name, None) not in (None, neutral, [])
        refuse_if(is_set, name, "is not supported here: use /v1/completions")
    data["priority"] = inference.priority
    mode = validate(_Options, data)
    refuse_if(mode.chat and rows > 1, "chat", f"takes one row of `text_input`. Given: {rows}")
    data = {"temperature": float(mode.do_sample), **data}
    return mode, validate(ChatOptions, data) if mode.chat else validate(_CompletionOptions, data)


def _packed(value: object) -> dict[str, Any]:
    try:
        options = parse_json(value.encode()) if isinstance(value, str) else value
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InvalidRequest("`sampling_parameters` must hold a JSON object", "sampling_parameters")
    return options


def _translate(
    texts: list[str], options: ChatOptions | _CompletionOptions, context: Context
) -> Request:
    options = without_defaults(options, context.model.sampling_defaults)
    if isinstance(options, ChatOptions):
        chat = options.conversation([{"role": "user", "content": texts[0]}])
        return options.prepare(context, chat).request
    refuse_if(options.suffix, "suffix", "is not supported")
    refuse_if("" in texts, "prompt", "cannot be empty")
    return options.completion_request(context, texts, options.add_special_tokens)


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
