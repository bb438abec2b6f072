"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardline_router.errors import InvalidRequest, TemplateError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Json = dict[str, Any]

# Names that the renderer takes besides the arguments of `apply_chat_template`.
_RENDERER_NAMES = frozenset({"self", "messages", "conversations"})


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (_RENDERER_NAMES | arguments.keys()) - {"documents"}

    def render(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self._tokenizer.chat_template:
            raise TemplateError(
                "this model has no chat template: send a prompt to /v1/completions or /generate, "
                "or start the server with --tokenizer-config-path",
                "messages",
            )
        # A variable named `chat_template` would let a client run a template of its own.
        if reserved := sorted(self._reserved.intersection(variables or ())):
            raise InvalidRequest(
                f"`chat_template_kwargs` may not set `{reserved[0]}`", "chat_template_kwargs"
            )
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(variables or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(
                f"the chat template refused `messages`: {str(error)[:300]}", "messages"
            ) from None
        return str(text)
