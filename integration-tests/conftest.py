import pytest
from servers import Server


@pytest.fixture(scope="session")
def smol():
    """The default model with the default flags."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def smol_fp32():
    with Server("--dtype", "float32") as server:
        yield server
