import functools
import shutil
import threading

import pytest

from shardline_shards.models.transformers_backend import model as adapter
from tests.checkpoints import make_checkpoint, oracle
from tests.shards.models.harness import expected_logits


@pytest.fixture(autouse=True)
def one_build_at_a_time(monkeypatch):
    """Ranks are threads here, and transformers patches torch while it builds a model."""
    lock, build = threading.Lock(), adapter.build

    def locked(*arguments):
        with lock:
            return build(*arguments)

    monkeypatch.setattr(adapter, "build", locked)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """family -> its folder, which tests share and must not change, and transformers' logits."""

    @functools.cache
    def make(family):
        folder = make_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, expected_logits(oracle(folder))

    return make


@pytest.fixture
def editable(tiny, tmp_path):
    """Like `tiny`, with a copy of the folder."""

    def copy(family="llama"):
        folder, expected = tiny(family)
        return shutil.copytree(folder, tmp_path / family), expected

    return copy
