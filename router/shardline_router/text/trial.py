"""Tries a large grammar in a process of its own, before the router compiles it.

llguidance recurses through `$ref` until its stack overflows, and some grammars take it minutes.
A thread can neither survive the first nor be stopped in the second.
"""

import re
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
_SAFE_CHARACTERS = 4096  # too few to nest deeply, and llguidance's own limits bound the rest
_STACK_BYTES = 1 << 20  # well under that of the router's threads


def check_affordable(lark: str) -> None:
    """Raise ValueError if compiling would crash or take too long. Other faults pass."""
    if len(lark) <= _SAFE_CHARACTERS:
        return
    status = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=lark.encode(), capture_output=True
    ).returncode
    if status in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it takes more than {CPU_SECONDS} s to compile")
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise ValueError("it nests too deeply")
    if status != 0:
        raise RuntimeError(f"the trial of a grammar ended with status {status}")


def _compile(lark: str) -> None:
    lark = re.sub(r"<\[\d+\]>", "<[0]>", lark)  # the model's token ids do not exist here
    LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
