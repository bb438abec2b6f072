"""What telemetry takes of the router's time, and so of its ceiling in tokens a second.

    python -m shardline_bench.telemetry_cost [long short whole scraped]

Two runs of one server differ by more than this, so py-spy samples a single run: 256 streams, on
simulated shards. It needs py-spy on the PATH, and the right to trace the router (root, or
kernel.yama.ptrace_scope=0).
"""

import asyncio
import linecache
import re
import shutil
import sys
import tempfile
from math import sqrt
from time import perf_counter

import uvloop

from shardline_bench.named import chosen, report
from shardline_bench.router.__main__ import ROOMY, background, client, p99_ms, simulated_server
from shardline_bench.router.target import Target

SECONDS = 60
STREAMS = 256
SCRAPE_PERIOD = 0.05  # the Kubernetes inference gateway's
CASES = {"long": 512, "short": 32, "whole": 512, "scraped": 512}  # tokens; `whole` is not streamed

# A sample counts if any frame of its stack matches: by its file, its function or its line of code.
# The timeline includes the log line.
_TIMELINE = (
    r"/(batches|journal|request_log|token_times|request_trace)\.py|timeline"
    r"|\b(spent|explain_queue|_time_prefills) \(|\bStage\.|_readings|\.hold\("
    r"|last_token_at|last_step_at|\bunwanted\b|\.tracing\b|trace\.headers|_journal\."
    r"|\b(end|record) \(\S*lifecycle\.py"
)
_LOG_LINE = r"telemetry/request_log\.py"
_SCRAPE = r"admin/routes\.py"


async def measure(case: str) -> None:
    tokens, is_scraped = CASES[case], case == "scraped"
    scrapes: list[float] = []

    async def scrape(target: Target) -> None:
        while is_scraped:
            began = perf_counter()
            await target.get("/metrics")
            scrapes.append(perf_counter() - began)
            await asyncio.sleep(began + SCRAPE_PERIOD - perf_counter())

    with simulated_server(*ROOMY, "--waiting-served-ratio", 0) as target:
        loads = (client(target, n, STREAMS, tokens, case != "whole") for n in range(STREAMS))
        async with background(*loads, scrape(target)):
            await asyncio.sleep(6 if is_scraped else 2)
            unhindered = scrapes[len(scrapes) // 4 :]  # the profiler's pauses would lengthen them
            scrapes.clear()
            before = await target.read()
            stacks = await _profile(target.router_pid)
            window = await target.read() - before
    share = _share(stacks, _TIMELINE)
    figures = {
        "router_ceiling_tokens_per_s": window.tokens / window.cpu_seconds,
        "timeline_percent": 100 * share,
        "of_which_log_line": 100 * _share(stacks, _LOG_LINE),
        "standard_error": 100 * sqrt(share * (1 - share) / sum(stacks.values())),
    }
    if is_scraped:
        figures["scrape_cpu_ms"] = 1e3 * _share(stacks, _SCRAPE) * window.cpu_seconds / len(scrapes)
        figures["scrape_p99_ms"] = p99_ms(unhindered)
    report(case, **figures)


async def _profile(pid: int) -> dict[str, int]:
    """How often each stack of the event loop's thread, which sets the ceiling, was seen running."""
    with tempfile.NamedTemporaryFile("r") as output:
        flags = f"record --pid {pid} --rate 250 --duration {SECONDS} --format raw --full-filenames"
        spy = await asyncio.create_subprocess_exec(
            "py-spy", *flags.split(), "--output", output.name, stdout=asyncio.subprocess.DEVNULL
        )
        if await spy.wait():
            raise SystemExit("py-spy failed")
        lines = (line.rpartition(" ") for line in output if "run_router" in line)
        return {_with_code(stack): int(count) for stack, _, count in lines}


def _with_code(stack: str) -> str:
    """py-spy writes a frame as `function (file:line)`."""
    places = re.findall(r"\(([^()]+/shardline_router/[^()]+):(\d+)\)", stack)
    return stack + "".join(linecache.getline(file, int(line)) for file, line in places)


def _share(stacks: dict[str, int], pattern: str) -> float:
    return sum(n for stack, n in stacks.items() if re.search(pattern, stack)) / sum(stacks.values())


if __name__ == "__main__":
    names = chosen(__doc__, CASES)
    if not shutil.which("py-spy"):
        sys.exit("this needs py-spy on the PATH: pip install py-spy")
    for name in names:
        uvloop.run(measure(name))
