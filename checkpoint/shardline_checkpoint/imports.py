"""Heavy imports make many objects and little garbage, so the collector only slows them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """What exists at the end is frozen, so later collections pass over it too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
