"""From a TGI body to a `Request`."""

from shardline_proto.sampling import Sampling
from shardline_router.api.context import Context, check_limit
from shardline_router.api.tgi.schema import GenerateBody, Parameters
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.request import Request


def to_request(body: GenerateBody, context: Context, streamed: bool) -> Request:
    options = body.parameters
    _check(options, context, streamed)
    stops, sampling = context.stops(options.stop), _sampling(options, context, streamed)
    prompt_ids = context.prompt_ids(body.inputs, "inputs", truncate=options.truncate)
    candidates = context.candidates(
        prompt_ids, options.best_of, options.seed, options.max_new_tokens, "max_new_tokens"
    )
    rule = options.grammar.rule("grammar") if options.grammar else None
    return Request(
        candidates=candidates,
        sampling=sampling,
        stop=stops,
        keep_stop_text=True,
        score_prompt=options.decoder_input_details,
        grammar=context.grammar(f"start: {rule}", "grammar") if rule else None,
        priority=options.priority,
        cache_salt=options.cache_salt,
    )


def _check(options: Parameters, context: Context, streamed: bool) -> None:
    longest = context.engine.limits.max_input_tokens
    check_limit("truncate", options.truncate or 0, longest, "--max-input-tokens")
    several = options.best_of > 1
    for broken, param, rule in (
        (options.watermark, "watermark", "is not supported"),
        (options.adapter_id, "adapter_id", "is not supported: this server has no adapters"),
        (several and not options.samples, "best_of", "above 1 needs sampling"),
        (several and options.seed is not None, "best_of", "above 1 cannot have a `seed`"),
        (several and streamed, "best_of", "above 1 cannot be streamed"),
        (options.decoder_input_details and streamed, "decoder_input_details", "cannot be streamed"),
    ):
        if broken:
            raise InvalidRequest(f"`{param}` {rule}", param)


def _sampling(options: Parameters, context: Context, streamed: bool) -> Sampling:
    top_n = context.top_n(options.top_n_tokens, "top_n_tokens")
    reports = streamed or options.details or options.decoder_input_details
    return Sampling(
        repetition_penalty=options.repetition_penalty,
        share_penalty=options.frequency_penalty,
        end_ids=context.codec.end_ids,
        temperature=max(options.temperature, 1 / bounds.SCALE) if options.samples else 0.0,
        top_k=context.top_k(options.top_k or 0),
        top_p=options.top_p or 1.0,
        typical_p=options.typical_p or 1.0,
        logprobs="processed" if reports or options.best_of > 1 else "none",
        top_n=top_n if reports else 0,
    )
