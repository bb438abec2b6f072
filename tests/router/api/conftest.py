from dataclasses import replace

import pytest

from tests.router.agent_model import agent_model
from tests.router.fake_engine import LIMITS, FakeServer


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return agent_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def shared_agent_server(thinker):
    with FakeServer(*thinker) as server:
        yield server


@pytest.fixture
def agent(shared_agent_server):
    """A server whose model thinks and calls tools."""
    shared_agent_server.engine.reset()
    limits = replace(LIMITS, max_input_tokens=4000, max_total_tokens=5000)
    shared_agent_server.engine.limits = limits
    return shared_agent_server
