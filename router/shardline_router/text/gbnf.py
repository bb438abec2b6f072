"""A client's own grammar, in llama.cpp's GBNF or in Lark, as Lark."""

import re

from llguidance.gbnf_to_lark import GrammarParser, is_lark_syntax, resolve

_MOST_RULES = 1000  # converting holds the GIL, for a time that grows with their square
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)


def as_lark(text: str) -> str:
    """Raises ValueError."""
    if is_lark_syntax(text) and not re.search(r"(?m)^\s*root\s*::=", text):
        return text
    if text.count("::=") > _MOST_RULES:
        raise ValueError(f"it has more than {_MOST_RULES} rules")
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_unescaped, text) + "\n")
        resolve(rules)
        start = rules.pop("start")
        # GBNF has no lexer, and llguidance's never backs up. As one lexeme, a grammar without
        # recursion keeps its exact meaning.
        whole = "WHOLE_TEXT_\nWHOLE_TEXT_: " if start.alternatives.is_terminal() else ""
        lines = [f"start: {whole}{start.alternatives.top_str()}", *map(str, rules.values())]
    except Exception as error:  # the converter raises this very class
        raise ValueError(" ".join(str(error).split())[:300]) from None
    return "\n".join(lines)


def _unescaped(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a code point, which Lark then cannot read."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()  # not a surrogate
