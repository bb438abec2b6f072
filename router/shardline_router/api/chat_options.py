"""The chat options of /v1 and of KServe: to a `Conversation`, and from that to a `Request`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import Field

from shardline_router.api.context import Context, refuse_if
from shardline_router.api.options import GenerationOptions
from shardline_router.chat.conversation import Conversation, FunctionTool, Json
from shardline_router.chat.reader import ReplyReader
from shardline_router.config import ApiConfig
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items, given
from shardline_router.request import Request


class FunctionName(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    arguments: dict[str, Any] | None = Field(None, description="TGI's name for `parameters`.")

    def to_tool(self) -> FunctionTool:
        schema = self.parameters or self.arguments or {"type": "object", "properties": {}}
        return FunctionTool(self.name, self.description or "", schema, self.strict)


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: FunctionName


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

    def conversation(self, messages: Iterable[Json]) -> Conversation:
        refuse_if(self.functions, "functions", "is not supported: send `tools`")
        for name in ("function_call", "audio", "web_search_options"):
            refuse_if(getattr(self, name) is not None, name, "is not supported")
        return Conversation(
            list(messages),
            self._tools(),
            requires_call=self.tool_choice not in ("auto", "none"),
            parallel_calls=self.parallel_tool_calls and self.tool_choice in ("auto", "required"),
            tool_prompt=self.tool_prompt,
            format=self.response_format,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs,
        )

    def _tools(self) -> list[FunctionTool]:
        tools = {tool.function.name: tool.function.to_tool() for tool in self.tools}
        refuse_if(len(tools) < len(self.tools), "tools", "has two functions with one name")
        choice = self.tool_choice
        if choice == "none":
            return []
        refuse_if(choice != "auto" and not tools, "tool_choice", "needs `tools`")
        if choice in ("auto", "required"):
            return list(tools.values())
        name = choice if isinstance(choice, str) else choice.function.name
        rule = f"must be auto, none, required or one of `tools`. {given(name)}"
        refuse_if(name not in tools, "tool_choice", rule)
        return [tools[name]]

    def prepare(
        self, context: Context, chat: Conversation, names: FieldNames = _CHAT_NAMES
    ) -> PreparedChat:
        """Only the sampling, the limits and the logprobs are read from here: `chat` is the rest."""
        _check_tools(chat)
        form = context.codec.chat
        prompt = form.prompt(chat)
        refuse_if(self.top_logprobs and not self.logprobs, "top_logprobs", "needs `logprobs: true`")
        top_n = context.top_n(self.top_logprobs, "top_logprobs") if self.logprobs else None
        ids = context.prompt_ids(prompt, names.messages, add_special_tokens=False)
        limit_name = "max_completion_tokens" if self.max_completion_tokens else names.max_tokens
        limit = self.max_completion_tokens or self.max_tokens
        candidates = context.candidates(ids, self.n, self.seed, limit, limit_name)

        answer = chat.format.rule(names.format) if chat.format else None
        grammar = context.grammar(f"start: {answer}", names.format) if answer else None
        if chat.callable_tools:
            grammar = context.grammar(form.grammar(chat, answer), "tools")
        # A call may open with a special token, which its reader has to see.
        shows_marker = chat.tools and form.has_special_marker
        request = replace(
            self._request(context, candidates, top_n, grammar),
            continues_prompt=chat.continue_final_message,
            allows_prose=answer is None,
            skip_special_tokens=self.skip_special_tokens and not shows_marker,
        )
        reader = partial(form.reader, chat, answer is None)
        return PreparedChat(request, prompt, reader, is_plain=not chat.tools)


def _check_tools(chat: Conversation) -> None:
    names = {tool.name for tool in chat.tools}
    refuse_if(len(names) < len(chat.tools), "tools", "has two functions with one name")
    for name in sorted(chat.allowed_tools or ()):
        refuse_if(name not in names, "tool_choice", f"must name one of `tools`. {given(name)}")
    refuse_if(chat.requires_call and not chat.callable_tools, "tool_choice", "needs `tools`")
    for tool in chat.tools:
        if isinstance(tool, FunctionTool) and tool.parameters.get("type", "object") != "object":
            rule = f"the parameters of {tool.name} must be an object"
            raise InvalidRequest(f"`tools`: {rule}", "tools")
