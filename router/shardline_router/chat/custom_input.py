"""The grammar of a custom tool's input, where a call holds it: as it is, or in a JSON string."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from shardline_router.chat.conversation import CustomTool
from shardline_router.chat.lark import ANY, Rules, quoted, without
from shardline_router.text.grammar import regex_rule

_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    rf"(?P<comment>//.*|#.*)|(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING}i?)"
    r"|(?P<regex>/(?:\\.|[^/\\\n])+/[imsux]*)|(?P<alias>->\s*\w+)|(?P<directive>%\w+)"
    r"|(?P<name>[A-Za-z_][\w-]*)"
)
_IMPORT = re.compile(r"^[ \t]*%import\s+common(?:\.(\w+)(?:\s*->\s*(\w+))?|\s*\(([^)]*)\))", re.M)
_DEFINITION = re.compile(r"^[ \t]*[?!]?([A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:", re.M)
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|x..|u....|U.{8}|[pP].|.)"
_REGEX_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*[:)])|\(\?P?<\w+>|\{[\d, ]+\}|[()|*+?^$]|\\[AzbB]"
    rf"|(?P<atom>\[\^?\]?(?:\[:\w+:\]|{_ESCAPE}|[^\]\\])*\]|{_ESCAPE}|.)",
    re.DOTALL,
)
_JSON_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
_NUMBER = r"(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)(?:[eE][+-]?[0-9]+)?"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
# Lark's `common`, spelt out so that it can be escaped like the rest.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


def as_lark(tool: CustomTool) -> str:
    if tool.syntax == "lark":
        return tool.definition
    return f"start: {regex_rule(tool.definition) if tool.syntax == 'regex' else ANY}"


def input_rule(rules: Rules, tool: CustomTool, before: str, after: str, escaped: bool) -> str:
    """The input between `before` and `after`. The tool's grammar has to be valid by itself."""
    source = _IMPORT.sub(_spell_out, as_lark(tool))
    source = _LARK_TOKEN.sub(lambda token: _rewrite(token, escaped), source)
    opening = quoted(before) if before else ""
    # As one lexeme it is safe from the lexer, which never backs up. Only recursion prevents that.
    if start := _as_terminals(rules, source):
        text = start if escaped else without(after.strip("\n") or after, start)
        return rules.lazy(f"{opening} {text} {quoted(after)}")
    nested = rules.rule(f"%lark {{\n{source}\n}}")
    return f"{opening} {nested} {quoted(after)}"


def _spell_out(found: re.Match[str]) -> str:
    names = [found[1]] if found[1] else found[3].replace(",", " ").split()
    if not all(name in _COMMON for name in names):
        return found[0]
    return "\n".join(f"{found[2] or name}: /{_COMMON[name]}/" for name in names)


def _rewrite(token: re.Match[str], escaped: bool) -> str:
    kind, text = token.lastgroup, token[0]
    if kind in ("comment", "alias"):
        return ""
    if not escaped or kind == "name":
        return text
    if kind == "directive":
        if text not in ("%ignore", "%import", "%llguidance"):
            raise ValueError(f"`{text}` cannot be used with this model's calls")
        return text
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        return f"/{_in_json(pattern, 's' in flags)}/{flags}"
    # The escapes of a Lark string mean the same in a regex.
    strings = [
        re.sub(r"\\.|[^\w ]", _as_regex, string[1:-1]) for string in re.findall(_STRING, text)
    ]
    pattern = f"[{'-'.join(strings)}]" if kind == "range" else strings[0]
    return f"/{_in_json(pattern, False)}/{'i' * text.endswith('i')}" if pattern else text


def _as_regex(found: re.Match[str]) -> str:
    text = found[0]
    return f"\\x{ord(text):02x}" if len(text) == 1 and text.isascii() else text


def _in_json(pattern: str, dot_is_all: bool) -> str:
    """A regex for the JSON spelling of what `pattern` matches."""
    return "".join(_json_atoms(pattern, dot_is_all))


def _json_atoms(pattern: str, dot_is_all: bool) -> Iterator[str]:
    modes = [dot_is_all]  # of each open group
    for token in _REGEX_TOKEN.finditer(pattern):
        text = token[0]
        if token.lastgroup != "atom":
            on, _, off = text.partition("-") if token.lastgroup == "flags" else ("", "", "")
            mode = (modes[-1] or "s" in on) and "s" not in off
            if text == ")":
                modes = modes[:-1] or modes
            elif text.startswith("("):
                modes = [*(modes[:-1] if text.endswith(")") else modes), mode]
            yield text
            continue
        atom = (r"[\s\S]" if modes[-1] else r"[^\n]") if text == "." else text
        escapes = [rf"\\(?-i:{e})" for c, e in _JSON_ESCAPES.items() if _matches(atom, c)]
        if atom.startswith(("[", "\\")) and not re.fullmatch(r"\\x[2-7].|\\\W", atom):
            escapes.append(rf'[{atom}&&[^"\\\x00-\x1f]]')
        yield f"(?:{'|'.join(escapes)})" if escapes else atom


def _matches(atom: str, character: str) -> bool:
    # Python lacks Unicode's classes. These characters are in none of the usual ones.
    atom = re.sub(r"\\([pP])(?:\{[^}]*\}|.)", lambda p: r"\w" if p[1] == "p" else r"\W", atom)
    atom = re.sub(r"\\[xu]\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", atom)
    atom = re.sub(r"\[:(\w+):\]", lambda name: r"\s" if name[1] == "space" else r"\w", atom)
    try:
        return re.fullmatch(atom, character) is not None
    except re.error:
        return False


def _as_terminals(rules: Rules, source: str) -> str | None:
    """Add the grammar as terminals and return its start, unless it needs a parser."""
    _, *parts = _DEFINITION.split(source)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    tokens = {name: list(_LARK_TOKEN.finditer(body)) for name, body in bodies.items()}
    uses = {name: {t[0] for t in tokens[name] if t.lastgroup == "name"} for name in bodies}
    rest = _LARK_TOKEN.sub(lambda token: "%" * (token.lastgroup == "directive"), source)
    if "start" not in bodies or re.search(r"[%<]|::|\][ \t]*:", rest):
        return None
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError:
        return None
    names: dict[str, str] = {}
    for name in order:
        body = _LARK_TOKEN.sub(lambda token: names.get(token[0], token[0]), bodies[name])
        names[name] = rules.lexeme(" ".join(body.split("\n")).strip() or '""')
    return names["start"]
