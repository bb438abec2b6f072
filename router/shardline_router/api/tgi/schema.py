"""TGI's request bodies."""

from pydantic import Field

from shardline_router.api.constraint import Constraint
from shardline_router.api.context import check_limit
from shardline_router.api.exchange import GenerationBody
from shardline_router.config import ApiConfig
from shardline_router.http import bounds
from shardline_router.http.body import (
    Integer,
    Items,
    Penalty,
    RepetitionPenalty,
    Scheduling,
    StopString,
)


class Parameters(Scheduling):
    max_new_tokens: Integer | None = Field(
        None, ge=1, description="The most tokens to generate. Default: fill the context."
    )
    do_sample: bool = Field(
        False, description="Implied by top_k, top_p, typical_p and a temperature other than 1."
    )
    temperature: float = Field(1.0, gt=0, le=bounds.SCALE, description="Higher is more random.")
    top_k: Integer | None = Field(
        None, ge=1, description="Sample from this many of the likeliest tokens."
    )
    top_p: float | None = Field(
        None, gt=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    typical_p: float | None = Field(
        None, gt=0, le=1, description="Sample from the most typical tokens that add up to this."
    )
    repetition_penalty: RepetitionPenalty = Field(
        1.0, description="Above 1, tokens of the prompt and output are less likely."
    )
    frequency_penalty: Penalty = Field(0.0, description="Times a token's share of the sequence.")
    seed: Integer | None = Field(
        None, ge=0, lt=2**64, description="Makes sampling repeatable. Default: random."
    )
    stop: Items[StopString] | StopString = Field(
        [], description="Texts that end the output. The match stays in it."
    )
    truncate: Integer | None = Field(None, ge=1, description="Cut the prompt's text from the left.")
    best_of: Integer = Field(1, ge=1, description="Sample this many, and return the likeliest.")
    grammar: Constraint | None = Field(
        None, description="Hold the output to a JSON Schema or a regex."
    )
    details: bool = Field(False, description="Report each token with its log probability.")
    decoder_input_details: bool = Field(False, description="Report the prompt's tokens too.")
    top_n_tokens: Integer = Field(0, ge=0, description="Alternatives to report for each token.")
    return_full_text: bool | None = Field(None, description="Put the prompt before the output.")
    watermark: bool = Field(False, description="Favour tokens that a detector can count.")
    adapter_id: str | None = Field(None, description="The name of a LoRA adapter.")

    @property
    def samples(self) -> bool:
        narrowed = (self.top_k, self.top_p, self.typical_p) != (None, None, None)
        return self.do_sample or narrowed or self.temperature != 1


class GenerateBody(GenerationBody):
    inputs: str = Field(min_length=1, description="The prompt. No chat template is applied.")
    parameters: Parameters = Field(
        default_factory=lambda: Parameters.model_validate({"do_sample": True}),
        description="As in TGI, leaving this out samples, and {} is greedy.",
    )

    def sequences(self, api: ApiConfig) -> int:
        check_limit("best_of", self.parameters.best_of, api.max_best_of, "--max-best-of")
        return self.parameters.best_of

    @property
    def has_grammar(self) -> bool:
        return self.parameters.grammar is not None


class RootBody(GenerateBody):
    stream: bool = Field(False, description="Send the reply as server-sent events, as it is made.")
