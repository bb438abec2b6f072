"""Runs commands one after another within one time limit, whatever each of them does."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

PASSED = "passed"
# Each signal, and the seconds that it is given. After the first, pytest and `shardline bench` print
# what they have. After the second, a Python that is stuck in a driver prints its stacks.
_ENDINGS = ((signal.SIGINT, 4.0), (signal.SIGABRT, 1.0), (signal.SIGKILL, 2.0))
_ENDING_SECONDS = sum(seconds for _, seconds in _ENDINGS)
_TAIL_BYTES = 500_000


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # of the time, relative to the other steps
    command: Sequence[str | Path]
    needs: tuple[str, ...] = ()  # earlier steps, without which it is skipped
    expects: str = ""  # in its output, where a status of 0 is not proof enough


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float = 0.0
    output: str = ""  # the tails of stdout, which has the figures, and of stderr
    log: str = ""


def run_all(
    steps: Sequence[Step], deadline: float, environment: Mapping[str, str], folder: Path
) -> Iterator[Outcome]:
    """A step may take its share of the time that is left, so a hang starves no later step."""
    passed: set[str] = set()
    for index, step in enumerate(steps):
        if lacking := [name for name in step.needs if name not in passed]:
            yield Outcome(step, f"skipped: needs {lacking[0]}")
            continue
        shares = sum(later.share for later in steps[index:])
        limit = (deadline - _ENDING_SECONDS - time.monotonic()) * step.share / shares
        if limit <= 0:
            yield Outcome(step, "skipped: no time left")
            continue
        outcome = run(step, limit, environment, folder)
        if outcome.verdict == PASSED:
            passed.add(step.name)
        yield outcome


def run(step: Step, limit: float, environment: Mapping[str, str], folder: Path) -> Outcome:
    began = time.monotonic()
    # Files, since a pipe stays open for as long as any descendant lives.
    with TemporaryFile() as output, TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(step, "failed to start", log=str(error))
        try:
            status = process.wait(limit)
            verdict = f"failed with status {status}" if status else PASSED
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        finally:
            _end_session(process.pid)
            process.poll()
        figures = _tail(output)
        if verdict == PASSED and step.expects not in figures:
            verdict = f'failed: did not say "{step.expects}"'
        return Outcome(step, verdict, time.monotonic() - began, figures, _tail(log))


def _end_session(session: int) -> None:
    """A process group would not do: a server gives each of its children one."""
    for ending, seconds in _ENDINGS:
        deadline, told = time.monotonic() + seconds, set[int]()
        while (alive := set(_members(session))) and time.monotonic() < deadline:
            for pid in alive - told:
                with suppress(ProcessLookupError):
                    os.kill(pid, ending)
            told |= alive
            time.sleep(0.05)


def _members(session: int) -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            status = (folder / "stat").read_bytes().rpartition(b")")[2]
            state, _, _, its_session, *_ = status.split()
            if int(its_session) == session and state != b"Z":
                yield int(folder.name)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return file.read().decode(errors="replace")
