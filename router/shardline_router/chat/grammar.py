"""The grammar of a whole reply: perhaps thinking, then text, an answer in a format, or calls.

It is all text: `guide.py` lets a tag that is a token of its own stand for its letters.
"""

from collections.abc import Sequence
from typing import Literal

from shardline_router.chat.arguments import Arguments
from shardline_router.chat.conversation import Conversation, Tool
from shardline_router.chat.forms import Calls, Form, marker
from shardline_router.chat.lark import ANY, SPACE, Rules, either, literal, quoted, without
from shardline_router.chat.raw_strings import closings_of

Thinking = Literal["open", "possible", "over"]  # where the prompt leaves it


def reply_grammar(
    form: Form, chat: Conversation, tools: Sequence[Tool], answer: str | None, thinking: Thinking
) -> str:
    """If the reply makes no call it matches the rule `answer`, or else is free."""
    rules = Rules()
    text = rules.rule(answer) if answer else ANY
    is_prose = not (answer or chat.requires_call or form.text_header)
    options = []
    if tools:
        # A required call in plain JSON is the whole reply, and KServe returns it as it stands.
        is_bare = chat.requires_call and not (form.reasoning or any(map(marker, form.calls.starts)))
        calls = rules.rule(_calls(rules, form.calls, tools, chat.parallel_calls, is_prose, is_bare))
        options.append(calls)
        if form.preamble_header and form.reasoning:
            words = rules.lazy(f"{ANY} {quoted(form.reasoning.close)}")
            header = _opening(rules, *form.spellings(form.preamble_header))
            options.append(f"{header} {words} {calls}")
    if not chat.requires_call:
        lead = r"/\n{1,2}/?" if answer and form.reasoning else ""
        if form.text_header:
            lead = _opening(rules, *form.spellings(form.text_header))
        options.append(f"{lead} {text}")
    body = rules.rule(either(options))
    if form.reasoning is None or thinking == "over":
        return rules.text(body)
    thought = rules.lazy(f"{ANY} {quoted(form.reasoning.close)}")
    if thinking == "open":
        return rules.text(f"{thought} {body}")
    return rules.text(f"{_opening(rules, form.reasoning.open)} {thought} {body} | {body}")


def _opening(rules: Rules, *texts: str) -> str:
    return rules.lazy(f"{SPACE}? {either(map(quoted, texts))}")


def _calls(
    rules: Rules, form: Calls, tools: Sequence[Tool], parallel: bool, is_prose: bool, is_bare: bool
) -> str:
    first, last = ("", "") if is_bare else (f"{SPACE}?", r'"\n"?')
    closings = closings_of(form, [tool.name for tool in tools])
    arguments = {
        tool.name: rules.rule(Arguments(rules, tool, form.pairs, closings).rule() or '""')
        for tool in tools
    }
    if closings:  # they have a name and its bracket as one lexeme
        heads = {name: either(quoted(name + m) for m in form.middles) for name in arguments}
    else:
        middle = rules.rule(either(map(literal, form.middles)))
        heads = {name: f"{quoted(name)} {middle}" for name in arguments}
    call = rules.rule(either(f"{heads[name]} {rule}" for name, rule in arguments.items()))

    firsts = []
    for start in filter(marker, form.starts):
        tag = marker(start) if is_prose else start.partition("\0")[0]
        opening = rules.lazy(f"{ANY} {quoted(tag)}") if is_prose else _opening(rules, tag)
        firsts.append(f"{opening} {literal(start.removeprefix(tag))} {call}")
    if unmarked := [start for start in form.starts if not marker(start)]:
        if is_prose:  # it is a call only once it has named a tool, and come to its arguments
            starts = rules.lexeme(f"{ANY} {either(map(quoted, unmarked))}")
            middles = rules.lexeme(either(map(quoted, form.middles)))
            for name, rule in arguments.items():
                firsts.append(f"{rules.lazy(f'{starts} {quoted(name)} {middles}')} {rule}")
        elif unmarked[0].endswith('"'):  # a name in JSON is one lexeme with its quotes
            rest = literal(form.middles[0][1:])
            named = (f"{quoted(f'{chr(34)}{n}{chr(34)}')} {rest} {r}" for n, r in arguments.items())
            firsts.append(f"{first} {literal(unmarked[0][:-1])} {either(named)}")
        else:
            firsts.append(f"{first} {literal(unmarked[0])} {call}")

    more = f"({either(map(literal, form.separators))} {call})*" if form.separators else ""
    if form.text_follows and is_prose:
        last = rules.lexeme(without(marker(form.starts[0]) or form.starts[0]))
    ends = [end for end in form.ends if not (is_bare and end.endswith("```"))]
    return f"{either(firsts)} {more if parallel else ''} {either(map(literal, ends))} {last}"
