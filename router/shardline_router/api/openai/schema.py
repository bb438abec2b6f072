"""OpenAI's request bodies, with the extra fields that vLLM's and TGI's clients send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_router.api.constraint import Constraint
from shardline_router.api.context import check_limit
from shardline_router.api.exchange import GenerationBody
from shardline_router.config import ApiConfig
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

Bias = Annotated[float, Field(ge=-100, le=100)]
TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class StreamOptions(Fields):
    include_usage: bool = Field(False, description="Add a last chunk with the usage.")
    continuous_usage_stats: bool = Field(False, description="Put the usage so far in every chunk.")


class CommonBody(GenerationBody, Scheduling):
    model: str | None = Field(None, description="With one generator, any name reaches it.")
    max_tokens: Integer | None = Field(None, ge=1)
    n: Integer = Field(1, ge=1, le=bounds.CHOICES)
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Integer = Field(0, ge=-1, description="0 and -1 are off.")
    min_p: float = Field(0.0, ge=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: dict[TokenIdText, Bias] = Field(
        {}, max_length=bounds.TOKEN_ID_ENTRIES, fail_fast=True
    )
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Items[StopString] | StopString = Field([], description="The match is left out.")
    stop_token_ids: Items[Integer] = Field([], max_length=bounds.TOKEN_ID_ENTRIES)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = Field(False, description="Go on after the model's end tokens.")
    min_tokens: Integer = Field(0, ge=0, description="Nothing ends the output before this many.")
    skip_special_tokens: bool = True
    response_format: Constraint | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=lambda: StreamOptions.model_validate({}))

    @property
    def has_grammar(self) -> bool:
        return self.response_format is not None


class CompletionBody(CommonBody):
    prompt: str | Items[str] | Items[Integer] | Items[Items[Integer]]
    max_tokens: Integer | None = Field(None, ge=0, description="Default: 16. 0 needs `echo`.")
    best_of: Integer | None = Field(None, ge=1, description="Sample this many, return the best n.")
    logprobs: Integer | None = Field(None, ge=0, description="Alternatives to report per token.")
    echo: bool = Field(False, description="Put the prompt first, in the text and the logprobs.")
    add_special_tokens: bool = True
    suffix: str = Field("", description="Not supported: refused.")

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def samples(self) -> int:
        return max(self.n, self.best_of or 1)

    def sequences(self, api: ApiConfig) -> int:
        prompts = len(self.prompts)
        check_limit("prompt", prompts, api.max_client_batch_size, "--max-client-batch-size")
        if self.samples > self.n:
            check_limit("best_of", self.samples, api.max_best_of, "--max-best-of")
        return prompts * self.samples


class ContentPart(Fields):
    type: Literal["text", "refusal"] = Field("text", description="Images and audio are refused.")
    text: str = ""
    refusal: str = ""


class PastFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Fields):
    id: str | int = ""
    function: PastFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    function_call: None = Field(None, description="Refused: send `tool_calls`.")
    content: str | Annotated[Items[ContentPart], Field(max_length=bounds.CONTENT_PARTS)] | None = (
        None
    )
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = Field([], max_length=bounds.TOOLS)
    tool_call_id: str | None = None


class FunctionName(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    arguments: dict[str, Any] | None = Field(None, description="TGI's name for `parameters`.")


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: FunctionName


class ChatBody(CommonBody):
    messages: Items[Message] = Field(min_length=1, max_length=bounds.MESSAGES)
    max_completion_tokens: Integer | None = Field(
        None, ge=1, description="Wins over `max_tokens`. Default: fill the context."
    )
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, description="Needs `logprobs`.")
    tools: Items[Tool] = Field([], max_length=bounds.TOOLS)
    tool_choice: str | NamedTool = Field("auto", description="auto, none, required or a tool.")
    parallel_tool_calls: bool = True
    tool_prompt: str | None = Field(None, description="Your own words to introduce the tools.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(False, description="Go on with the last message.")
    modalities: Items[Literal["text"]] = Field([], description="Only text can be produced.")
    functions: Items[Any] = Field([], description="Refused: send `tools`.")
    function_call: Any = Field(None, description="Refused: send `tool_choice`.")
    audio: Any = Field(None, description="Refused.")
    web_search_options: Any = Field(None, description="Refused.")

    def sequences(self, api: ApiConfig) -> int:
        return self.n

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)
