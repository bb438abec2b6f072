"""The version that replies report."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("shardline")
except PackageNotFoundError:  # run from a source tree
    VERSION = "0+unknown"


def system_fingerprint(facts: Mapping[str, object]) -> str:
    """This release, and the weights that a model's shards have reported."""
    weights = str(facts.get("weights_fingerprint", ""))[:12]
    return f"shardline-{VERSION}-{weights}".removesuffix("-")
