"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

import inspect
from typing import TYPE_CHECKING

from shardline_router.chat.conversation import INPUT, Conversation, FunctionTool, Json, Tool
from shardline_router.errors import InvalidRequest, TemplateError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Names that the renderer takes besides the arguments of `apply_chat_template`.
_RENDERER_NAMES = frozenset({"self", "messages", "conversations"})


def described(tool: Tool) -> Json:
    """A tool as templates take it."""
    if isinstance(tool, FunctionTool):
        schema = tool.parameters
    else:
        schema = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
    return {"name": tool.name, "description": tool.description, "parameters": schema}


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (_RENDERER_NAMES | arguments.keys()) - {"documents"}

    def render(self, chat: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise TemplateError(
                "this model has no chat template: send a prompt to /v1/completions or /generate, "
                "or start the server with --tokenizer-config-path",
                "messages",
            )
        # A variable named `chat_template` would let a client run a template of its own.
        if reserved := sorted(self._reserved.intersection(chat.template_variables)):
            raise InvalidRequest(
                f"`chat_template_kwargs` may not set `{reserved[0]}`", "chat_template_kwargs"
            )
        opens_turn = chat.add_generation_prompt and not chat.continue_final_message
        try:
            text = self._tokenizer.apply_chat_template(
                list(chat.messages),
                tools=[{"type": "function", "function": described(t)} for t in chat.tools] or None,
                tokenize=False,
                add_generation_prompt=opens_turn,
                continue_final_message=chat.continue_final_message,
                **chat.template_variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(
                f"the chat template refused `messages`: {str(error)[:300]}", "messages"
            ) from None
        return str(text)
