"""The digest of the weights: every byte counts, and a large file is read only once."""

import os
import shutil

import pytest

from shardline_checkpoint import fingerprint as module
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.fingerprint import Fingerprinting, fingerprint


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A file of several parts."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(module, "PART_BYTES", 1024)
    monkeypatch.setattr(module, "_READ_BYTES", 256)
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model" / "model.safetensors").write_bytes(bytes(3000))
    return path


def overwrite(path, offset):
    """As `cp --preserve=timestamps` could: only the time of the last change gives it away."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"x")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_it_follows_the_bytes_and_not_the_place(weights, tmp_path):
    seen = {fingerprint(weights.parent)}
    assert fingerprint(shutil.copytree(weights.parent, tmp_path / "copy")) in seen
    for offset in (0, 1023, 1024, 2999):
        overwrite(weights, offset)
        seen.add(fingerprint(weights.parent))
    assert len(seen) == 5


def test_an_unchanged_file_is_not_read_again_and_no_cache_is_needed(weights, monkeypatch):
    first = fingerprint(weights.parent)
    with monkeypatch.context() as unreadable:
        unreadable.setattr(module, "_part_digest", None)
        assert fingerprint(weights.parent) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert fingerprint(weights.parent) == first


def test_a_write_while_loading_is_refused_and_a_change_of_mode_is_not(weights):
    loading = Fingerprinting(weights.parent)
    first = loading.finish()
    weights.chmod(0o600)
    assert loading.finish() == first
    overwrite(weights, 7)
    with pytest.raises(SetupError, match=r"model\.safetensors was overwritten while"):
        loading.finish()
