"""From a TGI body to a `Request`."""

import re

from shardline_proto.sampling import Sampling
from shardline_router.api.adapters import BASE_NAMES
from shardline_router.api.context import Context, check_limit, refuse_if
from shardline_router.api.tgi.schema import GenerateBody, Parameters
from shardline_router.http import bounds
from shardline_router.request import Request

_IMAGE = re.compile(r"!\[\]\(((?:data:|https?://)[^()]*)\)")


def prompt_of(inputs: str, context: Context) -> str:
    """`![](URL)` is an image only to a model that has a vision tower."""
    return context.with_images(_IMAGE.split(inputs), "inputs") if context.model.vision else inputs


def to_request(body: GenerateBody, context: Context, streamed: bool) -> Request:
    options = body.parameters
    _check(options, context, streamed)
    stops, sampling = context.stops(options.stop), _sampling(options, context, streamed)
    text, kept = prompt_of(body.inputs, context), options.truncate
    prompt_ids = context.prompt_ids(context.codec.truncated(text, kept) if kept else text, "inputs")
    candidates = context.candidates(
        prompt_ids, options.best_of, options.seed, options.max_new_tokens, "max_new_tokens"
    )
    return Request(
        candidates=candidates,
        sampling=sampling,
        stop=stops,
        keep_stop_text=True,
        score_prompt=options.decoder_input_details,
        grammar=options.grammar.grammar(context, "grammar") if options.grammar else None,
        priority=options.priority,
        cache_salt=options.cache_salt,
        adapter=context.adapter,
    )


def _check(options: Parameters, context: Context, streamed: bool) -> None:
    longest = context.engine.limits.max_input_tokens
    check_limit("truncate", options.truncate or 0, longest, "--max-input-tokens")
    if options.adapter_id and options.adapter_id not in BASE_NAMES:
        context.check_adapters_are_on()
    if options.best_of > 1:
        refuse_if(not options.samples, "best_of", "above 1 needs sampling")
        refuse_if(options.seed is not None, "best_of", "above 1 cannot have a `seed`")
        refuse_if(streamed, "best_of", "above 1 cannot be streamed")
    if streamed:
        refuse_if(options.decoder_input_details, "decoder_input_details", "cannot be streamed")


def _sampling(options: Parameters, context: Context, streamed: bool) -> Sampling:
    top_n = context.top_n(options.top_n_tokens, "top_n_tokens")
    reports = streamed or options.details or options.decoder_input_details
    return context.sampling(
        options,
        frequency_penalty=0.0,  # TGI means another formula by this name
        share_penalty=options.frequency_penalty,
        watermark_gamma=context.model.watermark_gamma if options.watermark else 0.0,
        watermark_delta=context.model.watermark_delta if options.watermark else 0.0,
        end_ids=context.codec.end_ids,
        temperature=max(options.temperature, 1 / bounds.SCALE) if options.samples else 0.0,
        logprobs="processed" if reports or options.best_of > 1 else "none",
        top_n=top_n if reports else 0,
    )
