from contextlib import ExitStack

import pytest

from shardline_router.chat.codec import Codec
from tests.router.fake_engine import FakeServer
from tests.router.tokenizers_for_tests import byte_level, sentence_piece, write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model with a byte-level tokenizer, and its codec."""
    model = write_model(tmp_path_factory.mktemp("bytes"), byte_level())
    return model, Codec.load(model)


@pytest.fixture(scope="session")
def tiny_pieces(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("pieces"), sentence_piece())
    return model, Codec.load(model)


@pytest.fixture(scope="module")
def shared_server(tiny):
    with FakeServer(*tiny) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.engine.reset()
    return shared_server


@pytest.fixture
def start_server(tiny):
    """Starts a server with other settings, or another model."""
    with ExitStack() as stack:
        yield lambda model=tiny, **settings: stack.enter_context(FakeServer(*model, **settings))
