"""The generation options of /v1 and of KServe, and the `Request` that they make."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shardline_router.api.context import Context, check_limit, refuse_if
from shardline_router.api.exchange import GenerationBody
from shardline_router.api.peer_constraints import ConstraintFields
from shardline_router.api.peer_fields import PeerFields
from shardline_router.api.sampling_defaults import with_defaults
from shardline_router.api.token_options import TokenOptions
from shardline_router.http import bounds
from shardline_router.http.body import (
    Fields,
    Integer,
    Items,
    Penalty,
    RepetitionPenalty,
    Scheduling,
    StopString,
)
from shardline_router.request import Candidate, Grammar, Request
from shardline_router.text.long_texts import enough_of

_DEFAULT_MAX_TOKENS = 16  # of a completion
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("must be at least 1, or -1 for as many as fit")
    return value


TokenCount = Annotated[Integer, Field(ge=-1), AfterValidator(_not_zero)]


_NO_IDS: frozenset[int] = frozenset()


class StreamOptions(Fields):
    include_usage: bool = Field(False, description="Add a last chunk with the usage.")
    continuous_usage_stats: bool = Field(False, description="Put the usage so far in every chunk.")


class GenerationOptions(TokenOptions, ConstraintFields, PeerFields, GenerationBody, Scheduling):
    model: str | None = Field(
        None, description="A model or an adapter. A lone model with no adapters takes any name."
    )
    max_tokens: TokenCount | None = Field(
        None, description="The most tokens to generate. -1 fills the context."
    )
    n: Integer = Field(
        1, ge=1, le=bounds.CHOICES, description="How many replies to generate for each prompt."
    )
    temperature: float = Field(
        1.0, ge=0, le=2, description="Higher is more random, and 0 is greedy."
    )
    top_p: float = Field(
        1.0, ge=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    top_k: Integer = Field(0, ge=-1, description="Sample from this many tokens. 0 and -1 are off.")
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this share of the best."
    )
    typical_p: float = Field(
        1.0, gt=0, le=1, description="Sample from the most typical tokens that add up to this."
    )
    frequency_penalty: Penalty = Field(
        0.0, description="Taken off a logit for each use in the output."
    )
    presence_penalty: Penalty = Field(
        0.0, description="Taken off the logit of any token in the output."
    )
    repetition_penalty: RepetitionPenalty = Field(
        1.0, description="Above 1, tokens of the prompt and output are less likely."
    )
    repeat_last_n: Integer = Field(
        -1, ge=-1, lt=2**31, description="Penalties count only the last n tokens. -1 is all."
    )
    seed: Integer | None = Field(
        None, ge=-(2**63), lt=2**64, description="Makes sampling repeatable. -1 is random."
    )
    stop: Items[StopString] | StopString = Field(
        [], description="Texts that end the output. The match is left out."
    )
    stop_token_ids: Items[Integer] = Field(
        [],
        max_length=bounds.TOKEN_ID_ENTRIES,
        description="Tokens that end the output, besides the model's own.",
    )
    include_stop_str_in_output: bool = Field(
        False, description="Keep the text that matched `stop`."
    )
    ignore_eos: bool = Field(False, description="Go on after the model's end tokens.")
    min_tokens: Integer = Field(0, ge=0, description="Nothing ends the output before this many.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    truncate_prompt_tokens: TokenCount | None = Field(
        None, description="Cut the prompt to this many. -1: to what leaves room for the output."
    )
    truncation_side: Literal["left", "right"] = Field("left", description="The side that is cut.")
    stream: bool = Field(False, description="Send the reply as server-sent events, as it is made.")
    stream_options: StreamOptions = Field(
        default_factory=lambda: StreamOptions.model_validate({}),
        description="What a stream says of its usage.",
    )

    @property
    def has_grammar(self) -> bool:
        return self.response_format is not None

    def prompt_ids(
        self,
        context: Context,
        prompt: str | list[int],
        param: str,
        add_special_tokens: bool,
        max_tokens: int | None,
    ) -> tuple[int, ...]:
        if (kept := self.truncate_prompt_tokens) is None:
            return context.prompt_ids(prompt, param, add_special_tokens)
        if kept == -1:
            limits = context.engine.limits
            room = limits.max_total_tokens - max(max_tokens or 1, 1)
            kept = max(min(limits.max_input_tokens, room), 1)
        keeps_end = self.truncation_side == "left"
        if isinstance(prompt, str):
            text = enough_of(prompt, kept, context.codec.encode, end=keeps_end)
            prompt = context.codec.encode(text, add_special_tokens).ids
        cut = prompt[-kept:] if keeps_end else prompt[:kept]
        return context.prompt_ids(cut, param)

    def completion_request(
        self,
        context: Context,
        prompts: Sequence[str | list[int]],
        add_special_tokens: bool,
        samples: int = 1,
        top_n: int | None = None,
    ) -> Request:
        candidates: list[Candidate] = []
        wanted = _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        for prompt in prompts:
            ids = self.prompt_ids(context, prompt, "prompt", add_special_tokens, wanted)
            if self.max_tokens is None:
                limit = min(_DEFAULT_MAX_TOKENS, context.room_after(ids))
            else:
                limit = self.max_tokens or 1  # scoring alone samples a token, which is not shown
            candidates += context.candidates(ids, samples, self.seed, limit, "max_tokens")
        constraint = self.response_format
        grammar = constraint.grammar(context, "response_format") if constraint else None
        return self._request(context, candidates, top_n, grammar)

    def _request(
        self,
        context: Context,
        candidates: Sequence[Candidate],
        top_n: int | None,  # None if no logprobs are needed
        grammar: Grammar | None,
    ) -> Request:
        most = min(candidate.max_new_tokens for candidate in candidates)
        check_limit("min_tokens", self.min_tokens, most, "the most tokens that may be generated")
        rule = "cannot be combined with `response_format` or `tools`"
        refuse_if(grammar and self.min_tokens, "min_tokens", rule)
        context.check_token_ids(self.stop_token_ids, "stop_token_ids")
        model_ends = _NO_IDS if self.ignore_eos else context.codec.end_ids
        options = with_defaults(self, context.model.sampling_defaults)
        greedy = min(options.temperature, options.top_p) < 1 / bounds.SCALE
        sampling = context.sampling(
            options,
            **self.token_sampling(context),
            penalty_window=max(self.repeat_last_n, 0),
            min_new_tokens=self.min_tokens,
            end_ids=model_ends.union(self.stop_token_ids) if self.stop_token_ids else model_ends,
            logprobs="none" if top_n is None else context.model.logprobs_mode.split("_")[0],
            top_n=top_n or 0,
            **{"temperature": 0.0, "top_p": 1.0} if greedy else {},
            **_NO_PENALTIES if self.repeat_last_n == 0 else {},
        )
        return Request(
            candidates=tuple(candidates),
            sampling=sampling,
            stop=context.stops(self.stop),
            keep_stop_text=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            grammar=grammar,
            priority=self.priority,
            cache_salt=self.cache_salt,
            adapter=context.adapter,
        )
