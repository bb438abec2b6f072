"""The version that replies report."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("shardline")
except PackageNotFoundError:  # run from a source tree
    VERSION = "0+unknown"


def system_fingerprint(weights: str) -> str:
    return f"shardline-{VERSION}-{weights[:12]}".removesuffix("-")
