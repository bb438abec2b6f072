"""`shardline bench`: a sweep of loads on one server."""

import argparse
import asyncio
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from time import perf_counter

from tqdm import tqdm

from shardline_bench.traffic.client import Api, Asking, connect
from shardline_bench.traffic.figures import summarise
from shardline_bench.traffic.options import APIS, parse
from shardline_bench.traffic.prompts import Prompt, read_prompts, synthetic
from shardline_bench.traffic.results import Results, describe, write_csv, write_json
from shardline_bench.traffic.sample import LoadError
from shardline_bench.traffic.windows import Level, Load, Method, Run
from shardline_launcher.processes.descriptors import raise_file_limit

_NOT_SAVED = ("api_key", "goal", "json", "csv", "plot", "concurrency", "rate")


def main(argv: list[str]) -> int:
    """The levels that were finished are reported, whatever ends the sweep."""
    options = parse(argv)
    settings = {name: value for name, value in vars(options).items() if name not in _NOT_SAVED}
    results = Results("rate" if options.rate else "concurrency", options.goal, settings)
    with suppress(ValueError, OSError):  # each open request is a file
        raise_file_limit()
    try:
        asyncio.run(_sweep(options, results))
        status = 3 if results.goals and not results.best else 0
    except LoadError as error:
        print(f"shardline bench: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    if results.levels:
        _publish(options, results)
    return status


async def _sweep(options: argparse.Namespace, results: Results) -> None:
    rng = random.Random(options.seed)
    prompts = synthetic(rng, options.prompt_tokens, options.prefix_tokens)
    if options.prompts:
        prompts = cycle(read_prompts(options.prompts, options.encoding))
    method = Method(
        requests=options.requests,
        warm_up=options.warm_up,
        window=options.window,
        stability=options.stability / 100,
        max_windows=options.max_windows,
    )
    async with connect(options.url, options.api_key, options.timeout) as client:
        api = APIS[options.api](client, _asking(options))
        await api.discover()
        results.settings |= {"model": api.model, "ignore_eos": api.asking.ignore_eos}
        if (trial := await api.send(prompts, perf_counter())).error:
            raise LoadError(f"{client.url}{api.path} failed with {trial.error}: {trial.detail}")
        for amount in options.rate or options.concurrency:
            load = Load("rate" if options.rate else "concurrency", amount)
            run = await _run_with_progress(api, load, method, prompts, random.Random(rng.random()))
            results.levels.append(summarise(run))
            failures = {e.error: e.detail for each in run.windows for e in each.samples if e.error}
            for error, detail in failures.items():
                print(f"{load.kind} {amount:g}: {error}: {detail}", file=sys.stderr)
            if not results.levels[-1].requests:
                raise LoadError(f"every request failed at {load.kind} {amount:g}")


def _asking(options: argparse.Namespace) -> Asking:
    return Asking(
        model=options.model,
        max_tokens=options.max_tokens,
        ignore_eos=not options.prompts if options.ignore_eos is None else options.ignore_eos,
        stream=options.stream,
        rows=options.rows,
        shapes=dict(options.shape),
        extra=options.extra,
    )


async def _run_with_progress(
    api: Api, load: Load, method: Method, prompts: Iterator[Prompt], rng: random.Random
) -> Run:
    """Without a count of requests the bar is of windows, and a stable level ends it early."""
    total = method.requests or 1 + method.max_windows
    unit = "requests" if method.requests else "windows"
    layout = "{desc}: {bar} {n}/{total} {unit}, {elapsed}{postfix}"
    replies = 0

    def on_reply(windows: int) -> None:
        nonlocal replies
        replies += 1
        bar.set_postfix_str("" if method.requests else f"{replies} replies", refresh=False)
        bar.update(1 if method.requests else min(windows, total) - bar.n)

    name = f"{load.kind} {load.amount:g}"
    with tqdm(
        desc=name, total=total, unit=unit, bar_format=layout, miniters=0, leave=False, disable=None
    ) as bar:
        if bar.disable:
            print(f"Measuring {name}", file=sys.stderr)
        return await Level(api, load, method, on_reply).run(prompts, rng)


def _publish(options: argparse.Namespace, results: Results) -> None:
    print(describe(results))
    if options.json:
        write_json(results, options.json)
    if options.csv:
        write_csv(results, options.csv)
    if options.plot:
        from shardline_bench.traffic.plot import write_plot  # slow to import

        write_plot(results, options.plot)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
