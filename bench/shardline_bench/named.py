"""The command line and the output of a module whose benchmarks are chosen by name."""

import argparse
import json
from collections.abc import Collection


def chosen(about: str | None, known: Collection[str]) -> list[str]:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("names", nargs="*", default=list(known))
    names: list[str] = parser.parse_args().names
    if unknown := set(names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    return names


def report(benchmark: str, **figures: float) -> None:
    rounded = {name: round(value, 3) for name, value in figures.items()}
    print(json.dumps({"benchmark": benchmark, **rounded}), flush=True)
