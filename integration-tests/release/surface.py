"""A surface is what a program can rely on: subjects, each with a set of one-word facts.

In a file, a line is `subject: fact fact ...`. A later version may add subjects and facts.
"""

import operator
import re
from collections import defaultdict

# Clients branch on these fields, so their values are facts too.
_KEYWORDS = {
    *("object", "finish_reason", "role", "type", "code", "param", "error_type", "outcome"),
    *("datatype", "data_type", "platform", "state", "task", "level", "format_version"),
}
# The keys of these objects are tokens, or whichever stages took any time.
_MAPS = ("top_logprobs[]", "stages_ms", "server_ms", "steps")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
_AS_LOOSE = dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), operator.le)
_AS_LOOSE |= dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), operator.ge)
BOUNDS = tuple(_AS_LOOSE)
# Beyond these a request is only refused, so a higher default breaks no client. The limits on load
# are not among them, and TGI's command has to keep TGI's defaults.
_REQUEST_LIMIT = re.compile(
    r"(?!text-generation-launcher ).* --max-(stop-sequences|top-n-tokens|client-batch-size)"
)


class Surface(defaultdict):
    def __init__(self):
        super().__init__(set)

    def add(self, subject, *facts):
        self[subject].update("_".join(str(fact).split()) for fact in facts)

    def add_json(self, subject, value, path="$"):
        """One subject for each object in `value`, with a `field:type` fact for each field."""
        if isinstance(value, list):
            for item in value:
                self.add_json(subject, item, f"{path}[]")
        elif isinstance(value, dict):
            is_map = path.endswith(_MAPS) and "token" not in value
            for key, item in value.items():
                key = "*" if is_map else key
                self.add(f"{subject} {path}", *(key + kind for kind in _types(item)))
                if key in _KEYWORDS and isinstance(item, str | int):
                    self.add(f"{subject} {path}", f"{key}={item}")
                self.add_json(subject, item, f"{path}.{key}")

    def write(self, path):
        lines = (" ".join([f"{subject}:", *sorted(self[subject], key=_order)]) for subject in self)
        path.write_text("\n".join(sorted(lines)) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path):
        surface = cls()
        for line in path.read_text(encoding="utf-8").splitlines():
            subject, _, facts = f"{line} ".partition(": ")
            surface.add(subject, *facts.split())
        return surface

    def losses(self, now):
        """A line for each subject that `now` lacks, wholly or in part."""
        lines = []
        for subject, facts in sorted(self.items()):
            if subject not in now:
                lines.append(f"{subject} is gone")
            elif lost := sorted(f for f in facts if not _holds(subject, f, now[subject])):
                gained = " ".join(sorted(now[subject] - facts))
                lines.append(f"{subject} lost {' '.join(lost)}" + (gained and f" (new: {gained})"))
        return lines


def _types(value):
    if isinstance(value, list) and value:
        return {f"[]{kind}" for item in value for kind in _types(item)}
    return {":null" if value is None else f":{_TYPES.get(type(value), 'number')}"}


def _holds(subject, fact, facts):
    """A bound may widen, a null, an empty array or body may fill, and an integer is a number."""
    if fact in facts or fact == "content-type=none":
        return True
    name, _, bound = fact.partition("=")
    if name in _AS_LOOSE:
        bounds = [float(each.partition("=")[2]) for each in facts if each.startswith(f"{name}=")]
        return not bounds or any(_AS_LOOSE[name](each, float(bound)) for each in bounds)
    if name == "default" and _REQUEST_LIMIT.fullmatch(subject):
        defaults = (each.removeprefix("default=") for each in facts if each.startswith("default="))
        return any(int(each) >= int(bound) for each in defaults)
    field, _, kind = fact.rpartition(":")
    starts = {"null": (f"{field}:", f"{field}[]"), "array": f"{field}[]"}
    starts["number"] = f"{field}:integer"
    return kind in starts and any(each.startswith(starts[kind]) for each in facts)


def _order(fact):
    return ("le=", float(fact[3:])) if fact.startswith("le=") else (fact, 0)
