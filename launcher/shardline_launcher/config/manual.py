"""Writes the tables of docs/flags.md from the declarations. `make docs` runs it."""

import sys
from pathlib import Path

from shardline_launcher.config.parsing import option, sections
from shardline_proto.flags import Flag, declared

MARKER = "<!-- `make docs` writes the rest of this page from the declarations. -->\n"


def tables() -> str:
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


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + tables())
