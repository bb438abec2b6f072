"""One model's way to chat: a conversation's prompt, and the grammar and reader of its reply."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from shardline_router.chat.conversation import Conversation, CustomTool, Tool, split_images
from shardline_router.chat.declared import Declared
from shardline_router.chat.faults import check_custom, loosenings
from shardline_router.chat.forms import Reasoning
from shardline_router.chat.grammar import Thinking, reply_grammar
from shardline_router.chat.guide import Budget, ReplyGrammar
from shardline_router.chat.history import fitted
from shardline_router.chat.parser import ReplyParser
from shardline_router.chat.probes import Probes
from shardline_router.chat.reader import ReplyReader
from shardline_router.chat.template import ChatTemplate, thinking_switches
from shardline_router.errors import InvalidRequest, TemplateError
from shardline_router.request import Grammar
from shardline_router.text.grammar import CompiledGrammar, Grammars
from shardline_router.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Compile = Callable[[str, str], CompiledGrammar]  # Lark, and the field to blame
_MOST_PROSE_TAGS = 32  # each costs a look at every step. The model can spell out the others
_REMEMBERED = 16  # sets of tools that had to be loosened: an agent sends the same in each turn
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # as templates know


@dataclass(frozen=True)
class Plan:
    """How to generate one conversation's reply, and how to read it."""

    grammar: Grammar | None
    allows_prose: bool
    reader: Callable[[], ReplyReader]
    is_plain: bool  # the reply is text as it comes, and needs no reader
    shown_ids: frozenset[int]  # special tokens that the reader has to see


class ChatFormat:
    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        vocabulary: Vocabulary,
        grammars: Grammars,
        end_ids: frozenset[int],
        reasoning_parser: str | None = None,
    ) -> None:
        self._template = ChatTemplate(tokenizer)
        self._vocabulary = vocabulary
        self._loosened: dict[str, list[Tool]] = {}  # replaced, never changed: threads share it
        self._always_separates = reasoning_parser is not None
        probes = Probes(self._template, [vocabulary.label(end) for end in end_ids])
        assumed = Reasoning() if reasoning_parser not in (None, "auto") else None
        self.form, self._abilities = probes.learn(Declared(tokenizer), assumed)
        self._has_switch = probes.has_thinking_switch()

        backend = tokenizer.backend_tokenizer
        added = sorted(backend.get_added_tokens_decoder().items())
        controls = {id: t for id, t in added if grammars.is_control_token(id) and id not in end_ids}
        tags = self.form.tags()
        self._shown_ids = frozenset(id for id, token in added if token.content in tags)
        prose = [id for id, token in controls.items() if not token.special][:_MOST_PROSE_TAGS]
        self._spellings = {
            id: grammars.spelling(token.content)
            for id, token in controls.items()
            if id in self._shown_ids or id in prose
        }
        close = self.form.reasoning.after.rstrip() if self.form.reasoning else ""
        self._closing: list[int] = backend.encode(close, add_special_tokens=False).ids

    def prompt(self, chat: Conversation) -> str:
        if effort := chat.reasoning_effort:
            variables = {"reasoning_effort": _EFFORTS.get(effort, effort)}
            given = thinking_switches(effort != "none") | variables | dict(chat.template_variables)
            chat = replace(chat, template_variables=given)
        prompt = self._render(chat)
        reasoning = self.form.reasoning
        if reasoning and effort == "none" and _opens_turn(chat):
            thinking = self._thinking(chat, prompt)
            if thinking == "open":
                return prompt + reasoning.after
            if thinking == "possible" and not self._has_switch:
                return prompt + reasoning.before + reasoning.after
        return prompt

    def image_urls(self, chat: Conversation) -> list[str]:
        """In the order of the prompt, where the results of calls may have changed places."""
        if all(len(split_images(message["content"])) == 1 for message in chat.messages):
            return []
        messages = fitted(chat, self.form, self._abilities).messages
        return [url for each in messages for url in split_images(each["content"] or "")[1::2]]

    def _render(self, chat: Conversation) -> str:
        refusals = []
        for abilities in self._abilities.fallbacks():
            try:
                return self._template.render(fitted(chat, self.form, abilities))
            except TemplateError as error:
                refusals.append(error)
        raise refusals[0]

    def _thinking(self, chat: Conversation, prompt: str) -> Thinking:
        reasoning = self.form.reasoning
        if reasoning is None:
            return "over"
        if prompt.rstrip().endswith(reasoning.open):
            return "open"
        if chat.continue_final_message and (begun := chat.messages[-1]["content"]).strip():
            return "open" if begun.rfind(reasoning.open) > begun.rfind(reasoning.close) else "over"
        if self.form.text_header:  # any turn may end as the thinking does, so look for an empty one
            is_closed = prompt.endswith(reasoning.before + reasoning.after)
        else:
            is_closed = prompt.rstrip().endswith(reasoning.close)
        return "over" if is_closed else "possible"

    def plan(self, chat: Conversation, prompt: str, compile: Compile, format_name: str) -> Plan:
        form, thinking = self.form, self._thinking(chat, prompt)
        if chat.continue_final_message:  # the prompt has the header already
            form = replace(form, text_header="", preamble_header="")
        answer = chat.format.rule(format_name) if chat.format else None
        tools = chat.callable_tools
        budget = None
        if chat.thinking_budget is not None and thinking != "over":
            watcher = partial(ReplyParser, form, (), thinking)
            budget = Budget(chat.thinking_budget, self._closing, self._vocabulary, watcher)

        is_free = not (answer or chat.requires_call or form.text_header)
        if thinking == "over" and is_free and _opens_turn(chat):  # some models think even so
            thinking = "possible"

        grammar: Grammar | None = None
        if answer:  # by itself first, so that its faults are not laid to the tools
            grammar = compile(f"start: {answer}", format_name)
        if tools or budget or (answer and form.reasoning):
            lark = partial(reply_grammar, form, chat, answer=answer, thinking=thinking)
            key = repr((form, tools, answer, thinking, chat.requires_call, chat.parallel_calls))
            compiled, tools = self._compile(lark, key, tools, compile)
            grammar = ReplyGrammar(compiled, self._spellings, budget)

        separates = chat.separates_reasoning
        if separates is None:
            separates = bool(self._always_separates or chat.tools or answer)
        separates = separates or bool(form.text_header)
        parser = partial(
            ReplyParser, form, tools, thinking, answer is None, chat.requires_call, separates
        )
        is_plain = not tools and not (separates and form.reasoning)
        shown = frozenset() if is_plain else self._shown_ids
        return Plan(grammar, answer is None, lambda: ReplyReader(parser()), is_plain, shown)

    def _compile(
        self, lark: Callable[[Sequence[Tool]], str], key: str, tools: list[Tool], compile: Compile
    ) -> tuple[CompiledGrammar, list[Tool]]:
        """The grammar, and the tools as it has them: one that is not strict may be loosened.

        `key` has all that the grammar depends on, so that no request loosens another's tools.
        """
        param = "tools" if tools else "thinking_budget"
        if loosened := self._loosened.get(key):
            return compile(lark(loosened), param), loosened
        for tool in tools:
            if isinstance(tool, CustomTool):
                check_custom(tool, compile)
        with suppress(InvalidRequest, ValueError):
            return compile(lark(tools), param), tools
        compile('start: "."', param)  # grammars may be off altogether
        *attempts, last = loosenings(tools, self.form.calls.pairs, compile)
        for attempt in attempts:
            with suppress(InvalidRequest):
                compiled = compile(lark(attempt), param)
                break
        else:
            compiled, attempt = compile(lark(last), param), last
        self._loosened = dict([*self._loosened.items(), (key, attempt)][-_REMEMBERED:])
        return compiled, attempt


def _opens_turn(chat: Conversation) -> bool:
    return chat.add_generation_prompt and not chat.continue_final_message
