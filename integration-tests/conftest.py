from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import Server

from tests.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random checkpoint, for tests of processes: it loads and steps quickly."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def clients():
    """Threads to send requests from. A failed test does not wait for them."""
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def smol():
    """The default model with the default flags."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def smol_fp32():
    with Server("--dtype", "float32") as server:
        yield server
