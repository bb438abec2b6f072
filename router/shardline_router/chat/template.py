"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

import inspect
import re
from typing import TYPE_CHECKING

from shardline_router.chat.conversation import (
    INPUT,
    Conversation,
    CustomTool,
    Json,
    Tool,
    split_images,
)
from shardline_router.chat.parameters import schema_of
from shardline_router.errors import InvalidRequest, TemplateError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Names that the renderer takes besides the arguments of `apply_chat_template`.
_RENDERER_NAMES = frozenset({"self", "messages", "conversations"})
# The sandbox forbids changing a list, which templates written for other renderers do.
_APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
_POP = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")


def described(tool: Tool) -> Json:
    """A tool as templates take it."""
    description = tool.description
    if isinstance(tool, CustomTool) and tool.syntax != "text":
        description += f"\n`{INPUT}` must match this {tool.syntax} grammar:\n{tool.definition}"
    return {"name": tool.name, "description": description, "parameters": schema_of(tool)}


def thinking_switches(thinks: bool) -> dict[str, bool]:
    """The variables by which templates turn thinking on and off."""
    return {"enable_thinking": thinks, "thinking": thinks}


def _with_parts(message: Json) -> Json:
    if len(pieces := split_images(message.get("content") or "")) == 1:
        return message
    parts = [
        {"type": "image"} if place % 2 else {"type": "text", "text": piece}
        for place, piece in enumerate(pieces)
        if piece or place % 2
    ]
    return message | {"content": parts}


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""  # one, or several by name
        self.source = templates if isinstance(templates, str) else "".join(templates.values())
        if isinstance(templates, str) and templates:
            unchanging = _APPEND.sub(r"set \1 = \1 + [\2]", templates)
            tokenizer.chat_template = _POP.sub(r"set \1, \2 = \2[0], \2[1:]", unchanging)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (_RENDERER_NAMES | arguments.keys()) - {"documents"}

    def render(self, chat: Conversation) -> str:
        """A template writes its own placeholder for each image."""
        if not self._tokenizer.chat_template:
            raise TemplateError(
                "this model has no chat template: send a prompt to /v1/completions or /generate, "
                "or start the server with --chat-template or --tokenizer-config-path",
                "messages",
            )
        # A variable named `chat_template` would let a client run a template of its own.
        if reserved := sorted(self._reserved.intersection(chat.template_variables)):
            raise InvalidRequest(
                f"`chat_template_kwargs` may not set `{reserved[0]}`", "chat_template_kwargs"
            )
        opens_turn = chat.add_generation_prompt and not chat.continue_final_message
        messages = list(map(_with_parts, chat.messages))
        if "reasoning_content" not in self.source:  # some templates know it only as `thinking`
            messages = [
                m | {"thinking": m["reasoning_content"]} if m.get("reasoning_content") else m
                for m in messages
            ]
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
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
