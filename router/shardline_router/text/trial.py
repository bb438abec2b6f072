"""Tries a grammar without the model's tokenizer, and a large one in a process of its own.

llguidance recurses through `$ref` and through an object's properties until its stack overflows,
and some grammars take it minutes. A thread can neither survive the first nor be stopped in the
second.
"""

import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from subprocess import DEVNULL, PIPE

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_checkpoint.memory_file import memory_file
from shardline_router.workers import stop_if_abandoned

CPU_SECONDS = 2
SAFE_CHARACTERS = 4096  # too few to nest deeply, and llguidance's own limits bound the rest
TOO_SLOW = f"it takes more than {CPU_SECONDS} s to compile"
TOO_DEEP = "it nests too deeply"
_STACK_BYTES = 1 << 20  # well under that of the router's threads
_ROW_ITEMS = 20_000  # an optional property takes four, so the default fails at 500 in mid-reply
_BYTES = LLTokenizer("byte")
_GLANCE_SECONDS = 0.05  # between looks at whether a trial is still wanted

# Forcing looks ahead through all the text that has no alternative, which for `(a{999}){999}` takes
# seconds and hundreds of megabytes in each sequence.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def start_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Blocks, but releases the GIL. A grammar that is wrong or too complex leaves it in error."""
    grammar = LLMatcher.grammar_from_lark(_OPTIONS + lark)
    limits = LLParserLimits(max_items_in_row=_ROW_ITEMS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its listing of a Lark source that the client never wrote."""
    if matcher.get_error().startswith("NoExtension"):
        return "no text matches it"
    listing = re.compile(r"\s*(\d* \||\^+\s*$)")
    lines = [line for line in matcher.get_error().splitlines() if not listing.match(line)]
    return re.sub(r"at \d+\(\d+\): | <non-verbose/>", "", " ".join(" ".join(lines).split()))[:300]


def fault(lark: str) -> str:
    """Why the grammar does not compile. Empty if it does."""
    stop_if_abandoned()
    return _fault_here(lark) if len(lark) <= SAFE_CHARACTERS else _fault_elsewhere(lark)


def check_affordable(lark: str) -> None:
    """Raise ValueError if compiling would crash or take too long. Other faults pass."""
    if len(lark) > SAFE_CHARACTERS and (found := fault(lark)) in (TOO_SLOW, TOO_DEEP):
        raise ValueError(found)


@lru_cache(1024)
def _fault_here(lark: str) -> str:
    lark = re.sub(r"<\[\d+\]>", "<[0]>", lark)  # the model's token ids do not exist here
    return reason(start_matcher(_BYTES, lark))


@lru_cache(64)
def _fault_elsewhere(lark: str) -> str:
    done = _run([sys.executable, "-P", "-m", __name__], lark.encode())
    if done.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        return TOO_SLOW
    if done.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return TOO_DEEP
    if done.returncode != 0:
        raise RuntimeError(f"the trial of a grammar ended with status {done.returncode}")
    return done.stdout.decode()


def _run(command: list[str], text: bytes) -> subprocess.CompletedProcess[bytes]:
    """As `subprocess.run`, but the process is killed if the work is abandoned."""
    with os.fdopen(memory_file("grammar"), "w+b") as source:  # a pipe could keep us waiting
        source.write(text)
        source.seek(0)
        process = subprocess.Popen(command, stdin=source, stdout=PIPE, stderr=DEVNULL)
    with process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=_GLANCE_SECONDS)
                    return subprocess.CompletedProcess(command, process.returncode, output)
                stop_if_abandoned()
        finally:
            process.kill()


def _report() -> None:
    sys.stdout.buffer.write(_fault_here(sys.stdin.buffer.read().decode()).encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report).start()
