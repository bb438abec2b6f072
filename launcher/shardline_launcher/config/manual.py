"""Writes the tables of docs/flags.md from the declarations. `make docs` runs it."""

import sys
from pathlib import Path

from shardline_launcher.config.parsing import option, sections
from shardline_proto.flags import Flag, declared
from shardline_proto.vllm_flags import ALIASES, IDLE, SHORT

MARKER = "<!-- `make docs` writes the rest of this page from the declarations. -->\n"


def tables() -> str:
    return _own_tables() + _vllm_tables()


def _own_tables() -> str:
    return "".join(
        f"\n## {section.__doc__}\n\n| Flag | Default | Meaning | Commands |\n|---|---|---|---|\n"
        + "".join(_row(name, flag) for name, flag in declared(section).items())
        for section in sections().values()
    )


def _row(name: str, flag: Flag) -> str:
    usage = f"{option(name)} {flag.kind.metavar}".strip().replace("|", "\\|")
    short = f", `{flag.short}`" if flag.short else ""
    default = f"`{flag.shown_default}`" if flag.shown_default else ""
    meaning = flag.help + "; repeatable" * flag.repeats
    return f"| `{usage}`{short} | {default} | {meaning} | {', '.join(flag.commands)} |\n"


def _vllm_tables() -> str:
    def spellings(name: str) -> str:
        return ", ".join(f"`{each}`" for each in (name, *(s for s in SHORT if SHORT[s] == name)))

    lines = ["", "## Aliases from vLLM", "", "| vLLM's flag | Becomes | Note |", "|---|---|---|"]
    lines += [f"| {spellings(name)} | `{a.target}` | {a.note} |" for name, a in ALIASES.items()]
    lines += ["", "## Accepted from vLLM with a warning, as they change nothing here", ""]
    lines += ["| vLLM's flag | Only with | Reason |", "|---|---|---|"]
    lines += [
        f"| {spellings(name)} | {', '.join(i.only)} | {i.reason} |" for name, i in IDLE.items()
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + tables())
