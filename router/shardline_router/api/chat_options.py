"""The chat options of /v1 and of KServe: to a `Conversation`, and from that to a `Request`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from shardline_router.api.constraint import Constraint
from shardline_router.api.context import Context, refuse_if
from shardline_router.api.options import GenerationOptions, TokenCount
from shardline_router.chat.conversation import Conversation, CustomTool, FunctionTool, Json
from shardline_router.chat.parameters import schema_of
from shardline_router.chat.reader import ReplyReader
from shardline_router.config import ApiConfig
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items, given
from shardline_router.request import Request


class FunctionName(Fields):
    name: str = Field(
        pattern=r"^[A-Za-z0-9_.:-]{1,128}$", description="The name that the model calls it by."
    )


class Function(FunctionName):
    description: str | None = Field(None, description="Tells the model what the tool does.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    arguments: dict[str, Any] | None = Field(None, description="TGI's name for `parameters`.")

    def to_tool(self) -> FunctionTool:
        schema = self.parameters or self.arguments or {"type": "object", "properties": {}}
        return FunctionTool(self.name, self.description or "", schema, self.strict)


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"] = Field(description="The language of `definition`.")
    definition: str = Field(description="The grammar that the input must match.")


class InputFormat(Fields):
    type: Literal["text", "grammar"] = Field(
        "text", description="Any text, or text that matches `grammar`."
    )
    grammar: InputGrammar | None = Field(None, description="Needed if the type is `grammar`.")


class Custom(FunctionName):
    description: str | None = Field(None, description="Tells the model what the tool does.")
    format: InputFormat | None = Field(
        None, description="What its input must look like. Default: any text."
    )

    def to_tool(self) -> CustomTool:
        if self.format is None or self.format.type == "text":
            return CustomTool(self.name, self.description or "")
        if (grammar := self.format.grammar) is None:
            raise InvalidRequest(f"`tools`: the format of {self.name} needs a `grammar`", "tools")
        return CustomTool(self.name, self.description or "", grammar.syntax, grammar.definition)


class Tool(Fields):
    type: Literal["function", "custom"] = Field(
        "function", description="Which of the two other fields defines it."
    )
    function: Function | None = Field(None, description="A tool that takes JSON arguments.")
    custom: Custom | None = Field(None, description="A tool that takes text.")

    def to_tool(self, place: int) -> FunctionTool | CustomTool:
        if (tool := self.custom if self.type == "custom" else self.function) is None:
            param = f"tools[{place}].{self.type}"
            raise InvalidRequest(f"`{param}` is required", param)
        return tool.to_tool()


class NamedTool(Fields):
    function: FunctionName | None = Field(None, description="A function, by its name.")
    custom: FunctionName | None = Field(None, description="A custom tool, by its name.")

    @property
    def name(self) -> str:
        if (named := self.function or self.custom) is None:
            rule = "needs `function`, `custom` or `allowed_tools`"
            raise InvalidRequest(f"`tool_choice` {rule}", "tool_choice")
        return named.name


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = Field(
        "auto", description="Whether a call is optional or required."
    )
    tools: Items[NamedTool] = Field(
        max_length=bounds.TOOLS, description="The only tools that may be called."
    )


class ToolChoice(NamedTool):
    allowed_tools: AllowedTools | None = Field(None, description="The model still sees them all.")


@dataclass(frozen=True)
class FieldNames:
    """What a dialect calls the fields that an error may blame."""

    messages: str = "messages"
    max_tokens: str = "max_tokens"
    format: str = "response_format"


_CHAT_NAMES = FieldNames()


@dataclass(frozen=True)
class PreparedChat:
    request: Request
    prompt: str
    reader: Callable[[], ReplyReader]  # makes one for each candidate
    is_plain: bool  # the tokens' deltas are the reply's text as they are, so it needs no reader


class ChatOptions(GenerationOptions):
    """Any dialect gets its request from `ChatOptions.model_validate(options).prepare(...)`."""

    max_completion_tokens: TokenCount | None = Field(
        None, description="Wins over `max_tokens`. Default: fill the context."
    )
    logprobs: bool = Field(False, description="Report each token's log probability.")
    top_logprobs: Integer = Field(
        0, ge=0, description="Alternatives for each token. Needs `logprobs`."
    )
    tools: Items[Tool] = Field(
        [], max_length=bounds.TOOLS, description="The tools that the model may call."
    )
    tool_choice: str | ToolChoice = Field("auto", description="auto, none, required or a tool.")
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one reply.")
    tool_prompt: str | None = Field(None, description="Your own words to introduce the tools.")
    reasoning_effort: str | None = Field(None, description="For the template. none: no thinking.")
    thinking_budget: Integer | None = Field(
        None, ge=-1, description="The most tokens of reasoning. -1 is no limit."
    )
    thinking_token_budget: Integer | None = Field(
        None, ge=-1, description="vLLM's name for `thinking_budget`."
    )
    separate_reasoning: bool | None = Field(None, description="Keep reasoning out of `content`.")
    include_reasoning: bool = Field(True, description="If false, the reasoning is not sent.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    add_generation_prompt: bool = Field(
        True, description="End the prompt with an assistant's opening."
    )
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
        return super().has_grammar or bool(self.tools) or self._budget is not None

    @property
    def _budget(self) -> int | None:
        budgets = (self.thinking_budget, self.thinking_token_budget)
        return min((n for n in budgets if n is not None and n >= 0), default=None)

    def conversation(self, messages: Iterable[Json]) -> Conversation:
        refuse_if(self.functions, "functions", "is not supported: send `tools`")
        for name in ("function_call", "audio", "web_search_options"):
            refuse_if(getattr(self, name) is not None, name, "is not supported")
        chat = Conversation(
            list(messages),
            [tool.to_tool(place) for place, tool in enumerate(self.tools)],
            parallel_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=self._budget,
            separates_reasoning=self.separate_reasoning if self.include_reasoning else True,
            tool_prompt=self.tool_prompt,
            format=self.response_format,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs,
        )
        _check_tools(chat)
        return self._with_choice(chat)

    def _with_choice(self, chat: Conversation) -> Conversation:
        choice = self.tool_choice
        if choice == "auto" or (choice == "none" and not chat.tools):
            return chat
        if choice == "none":  # an agent's last turn, which it reads as it read the others
            separates = chat.separates_reasoning is not False
            return replace(chat, tools=(), separates_reasoning=separates)
        refuse_if(not chat.tools, "tool_choice", "needs `tools`")
        if choice == "required":
            return replace(chat, requires_call=True)
        if isinstance(choice, ToolChoice) and (allowed := choice.allowed_tools):
            names = frozenset(tool.name for tool in allowed.tools)
            return replace(chat, allowed_tools=names, requires_call=allowed.mode == "required")
        name = choice if isinstance(choice, str) else choice.name
        named = [tool for tool in chat.tools if tool.name == name]
        rule = f"must be auto, none, required or one of `tools`. {given(name)}"
        refuse_if(not named, "tool_choice", rule)
        return replace(chat, tools=named, requires_call=True, parallel_calls=False)

    def prepare(
        self, context: Context, chat: Conversation, names: FieldNames = _CHAT_NAMES
    ) -> PreparedChat:
        """Only the sampling, the limits and the logprobs are read from here: `chat` is the rest."""
        _check_tools(chat)
        form = context.codec.chat
        prompt = context.chat_prompt(chat, names.messages)
        refuse_if(self.top_logprobs and not self.logprobs, "top_logprobs", "needs `logprobs: true`")
        top_n = context.top_n(self.top_logprobs, "top_logprobs") if self.logprobs else None
        limit_name = "max_completion_tokens" if self.max_completion_tokens else names.max_tokens
        limit = self.max_completion_tokens or self.max_tokens
        ids = self.prompt_ids(context, prompt, names.messages, False, limit)
        if isinstance(chat.format, Constraint) and chat.format.type != "text":
            context.check_grammars_are_on(names.format)
        candidates = context.candidates(ids, self.n, self.seed, limit, limit_name)
        plan = form.plan(chat, prompt, context.grammar, names.format)
        request = replace(
            self._request(context, candidates, top_n, plan.grammar),
            continues_prompt=chat.continue_final_message,
            allows_prose=plan.allows_prose,
            shown_ids=plan.shown_ids,
        )
        return PreparedChat(request, prompt, plan.reader, plan.is_plain)


def _check_tools(chat: Conversation) -> None:
    names = {tool.name for tool in chat.tools}
    refuse_if(len(names) < len(chat.tools), "tools", "has two functions with one name")
    for name in sorted(chat.allowed_tools or ()):
        refuse_if(name not in names, "tool_choice", f"must name one of `tools`. {given(name)}")
    refuse_if(chat.requires_call and not chat.callable_tools, "tool_choice", "needs `tools`")
    for tool in chat.tools:
        is_strict = isinstance(tool, FunctionTool) and tool.strict
        if is_strict and schema_of(tool).get("type", "object") != "object":
            rule = f"the parameters of {tool.name} must be an object"
            raise InvalidRequest(f"`tools`: {rule}", "tools")
