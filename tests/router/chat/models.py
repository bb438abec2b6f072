"""Chat templates with tokenizers to match, and a way to put a reply through a model's form."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import pytest
from tokenizers import AddedToken
from transformers import TokenizersBackend

from shardline_router.chat.codec import Codec
from shardline_router.chat.conversation import CallDelta, ReasoningDelta, TextDelta
from shardline_router.events import Token
from shardline_router.request import Candidate, Request
from tests.router.tokenizers_for_tests import byte_level

PUBLISHED = Path(__file__).parents[4] / "shared/published/templates"


@dataclass(frozen=True)
class Model:
    ends: str  # these three are tokens, with spaces between them
    special: str = ""
    plain: str = ""  # added, but not special
    template: str | None = None  # None: the published one
    writes: str = "calls several"  # what its template can write of a turn


def _bars(*names):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return " ".join(f"<{bar}{name.replace(' ', '▁')}{bar}>" for name in names)


_DEEPSEEK = Model(
    _bars("end of sentence"),
    plain="<think> </think> "
    + _bars("User", "Assistant", "tool calls begin", "tool calls end", "tool sep")
    + " "
    + _bars("tool call begin", "tool call end"),
)
_THINKS = "calls several reasoning"
_CHATML = {"ends": "<|im_end|>", "special": "<|im_start|>"}
_QWEN = {**_CHATML, "plain": "<tool_call> </tool_call> <think> </think>"}
_MISTRAL = Model("</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS]")
_HEAD = "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
_TURN = "<s>{{ m.role }}\n{% if m.reasoning_content %}[HM]{{ m.reasoning_content }}[/HM]{% endif %}"
_TAIL = "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"


def own_template(call):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return _HEAD + _TURN + "{{ m.content }}" + calls + _TAIL


OWN = {
    "own-json": Model(
        "</s>",
        "[HM] [/HM] <do>",
        template=own_template("<do>{{ f.name }}#{{ c.id }} {{ f.arguments | tojson }}</do>"),
        writes=_THINKS,
    ),
    "own-tagged": Model(
        "</s>",
        plain="<do> </do> </is>",
        template=own_template(
            '<do>{{ f.name }};{% for k, v in f.arguments.items() %}<is of="{{ k }}">'
            "{{ v if v is string else v | tojson }}</is>{% endfor %}</do>"
        ),
        writes=_THINKS,
    ),
    "own-python": Model(
        "</s>",
        template=own_template(
            "{{ '[' if loop.first else ', ' }}{{ f.name }}({% for k, v in f.arguments.items() %}"
            "{{ k }}={{ '%r' % (v,) }}{{ ', ' if not loop.last }}{% endfor %})"
            "{{ ']' if loop.last }}"
        ),
        writes=_THINKS,
    ),
}
MODELS = OWN | {
    "DeepSeek-R1-Distill": _DEEPSEEK,
    "DeepSeek-V3.1": _DEEPSEEK,
    "GLM-4.6": Model(
        "<|user|> <|observation|>",
        "<|assistant|> <|system|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        writes=_THINKS,
    ),
    "Gemma-3": Model("<end_of_turn>", "<start_of_turn>", writes=""),
    "Gemma-4": Model(
        "<turn|> <|tool_response>",
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <tool_response|>',
        writes=_THINKS,
    ),
    "Granite-3.3": Model(
        "<|end_of_text|>", "<|start_of_role|> <|end_of_role|> <|tool_call|>", writes=""
    ),
    "Kimi-K2": Model(
        "<|im_end|>",
        "<|im_user|> <|im_assistant|> <|im_middle|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "LFM2.5": Model(
        "<|im_end|>",
        "<|im_start|> <|tool_call_start|> <|tool_call_end|>",
        "<think> </think>",
        writes=_THINKS,
    ),
    "Llama-3.1-Instruct": Model(
        "<|eot_id|> <|eom_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        writes="calls",
    ),
    "Mistral-Nemo": _MISTRAL,
    "Mistral-Small-3.2": _MISTRAL,
    "Phi-3.5": Model("<|end|>", "<|user|> <|assistant|> <|system|>", writes=""),
    "Qwen2.5-Instruct": Model(**_CHATML, plain="<tool_call> </tool_call>"),
    "Qwen3-Coder": Model(**_QWEN),
    "Qwen3-VL": Model(**_QWEN),
    "Qwen3.5": Model(**_QWEN, writes=_THINKS),
    "Qwen3": Model(**_QWEN, writes=_THINKS),
    "SmolLM3": Model(**_QWEN, writes=""),
    "gpt-oss": Model(
        "<|return|> <|call|>",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        writes="calls reasoning",
    ),
}


def names(writes=""):
    return [name for name, model in MODELS.items() if writes in model.writes]


@dataclass
class Turn:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # names, with arguments or a custom tool's input


class Forbidden(Exception):
    pass


class Chatter:
    """A model without weights."""

    def __init__(self, name, model=None, response_template=None, reasoning_parser=None):
        self.model = model = model or MODELS[name]
        if model.template is None and not PUBLISHED.exists():
            pytest.skip("the published templates are not here")
        self.template = model.template or (PUBLISHED / f"{name}.jinja").read_text()
        self.ends = model.ends.split()
        backend = byte_level()
        backend.add_special_tokens([*self.ends, *model.special.split()])
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in model.plain.split()])
        self.tokenizer = TokenizersBackend(
            tokenizer_object=backend,
            bos_token="<s>",
            eos_token=self.ends[0],
            chat_template=self.template,
            response_template=response_template,
        )
        end_ids = frozenset(map(backend.token_to_id, self.ends))
        self.codec = Codec(self.tokenizer, end_ids, backend.get_vocab_size(), reasoning_parser)
        self.chat = self.codec.chat
        source = re.sub(r"\{%-? (end)?generation -?%\}", "{{- '' -}}", self.template)
        jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        jinja.filters["tojson"] = lambda v, **how: json.dumps(v, **how | {"ensure_ascii": False})
        self._jinja = jinja.from_string(source, {"strftime_now": str, "eos_token": self.ends[0]})

    def render(self, messages, **variables):
        """With Jinja alone."""
        return self._jinja.render(messages=messages, bos_token="<s>", **variables)

    def plan(self, chat):
        return self.chat.plan(chat, self.chat.prompt(chat), self.codec.grammars.compile, "format")

    def ids(self, text, by_letter=False):
        pieces = text if by_letter else [text]
        return [id for piece in pieces for id in self.codec.encode(piece, False).ids]

    def reply(self, chat, text, by_letter=False, plan=None):
        """The turn that a model makes by writing `text`. Raises Forbidden."""
        plan = plan or self.plan(chat)
        ids = self.ids(text, by_letter) + self.ids(self.ends[0])
        guide = plan.grammar and plan.grammar.start()
        for count, (last, id) in enumerate(zip([None, *ids], ids, strict=False)):
            if guide and not guide.next_mask(last)[id // 8] >> id % 8 & 1:
                raise Forbidden(self.tokenizer.decode(ids[: count + 1]))
        return self.read(plan, ids)

    def read(self, plan, ids):
        candidate = Candidate(prompt_ids=(1,), max_new_tokens=len(ids), seed=0)
        request = Request(candidates=(candidate,), shown_ids=plan.shown_ids)
        stream, tokens = self.codec.stream(request, candidate), []
        for count, id in enumerate(ids, 1):
            reason = "eos_token" if id in self.codec.end_ids else "length"
            reason = reason if count == len(ids) else None
            tokens.append(Token(0, id, 0.0, *stream.push(id, reason)[:2], reason))
        reader = plan.reader()
        turn = turn_of(event for token in tokens for event in reader.read([token]))
        whole = Token(0, 0, 0.0, "", "".join(token.delta for token in tokens), reason)
        assert turn_of(plan.reader().read([whole])) == turn
        if reason == "eos_token":
            assert reader.made_whole_calls == bool(turn.calls)
            turn.calls = [(n, text if raw else json.loads(text)) for n, text, raw in turn.calls]
        return turn


def turn_of(events):
    turn = Turn()
    for event in events:
        match event:
            case TextDelta(text):
                turn.content += text
            case ReasoningDelta(text):
                turn.reasoning += text
            case CallDelta(number, name, arguments, is_custom):
                turn.calls += [[name, "", is_custom]] if name else []
                turn.calls[number][1] += arguments
    return turn
