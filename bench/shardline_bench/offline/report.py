"""The check's report, as Markdown."""

import re
import shlex
from collections.abc import Iterator, Sequence

from shardline_bench.offline.steps import PASSED, Outcome, Step

_LINES_IF_PASSED = 50


def summary(heading: str, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> str:
    passed = sum(outcome.verdict == PASSED for outcome in outcomes)
    seconds = sum(outcome.seconds for outcome in outcomes)
    lines = [
        heading,
        "",
        f"{passed} of {len(steps)} steps passed, in {seconds:.0f} s.",
        "",
        "| Step | Verdict | Seconds |",
        "|---|---|---|",
        *(f"| {each.step.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes),
        *(f"| {step.name} | not finished | |" for step in steps[len(outcomes) :]),
    ]
    return "\n".join(lines)


def render(heading: str, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> str:
    sections = (part for outcome in outcomes for part in _section(outcome))
    title = "# Shardline's offline check"
    return "\n\n".join([title, summary(heading, steps, outcomes), *sections]) + "\n"


def _section(outcome: Outcome) -> Iterator[str]:
    yield f"## {outcome.step.name}: {outcome.verdict}"
    yield _fenced("$ " + shlex.join(map(str, outcome.step.command)) + "\n" + outcome.output)
    if lines := outcome.log.splitlines():
        yield "The end of its log:"
        yield _fenced("\n".join(lines[-_LINES_IF_PASSED:] if outcome.verdict == PASSED else lines))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
