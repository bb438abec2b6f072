"""The digest of the weights: every byte counts, and a large file is read only once."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline_checkpoint import fingerprint as module
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.fingerprint import Fingerprinting, fingerprint
from shardline_launcher.processes.held import HeldCheckpoint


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


def test_a_read_only_cache_is_read(weights, monkeypatch):
    first, really_open = fingerprint(weights.parent), module.Path.open

    def read_only(path, mode="r", **options):  # permissions would not stop root
        if mode != "rb":
            raise PermissionError
        return really_open(path, mode, **options)

    monkeypatch.setattr(module.Path, "open", read_only)
    monkeypatch.setattr(module, "_part_digest", None)
    assert fingerprint(weights.parent) == first


def test_with_no_cache_a_servers_ranks_and_restarts_hash_once(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    first, hashed, really_hash = fingerprint(weights.parent), [], module._part_digest
    held = HeldCheckpoint(weights.parent, tmp_path / "held")
    held.copy_small_files()
    held.hold_weights()
    monkeypatch.setattr(module, "_part_digest", lambda *at: hashed.append(at) or really_hash(*at))
    with ThreadPoolExecutor(3) as ranks:
        assert set(ranks.map(fingerprint, [held.folder] * 6)) == {first}
    assert len(hashed) == 3  # the file's parts
    overwrite(weights, 7)
    assert fingerprint(held.folder) != first


def test_a_write_while_loading_is_refused_and_a_change_of_mode_is_not(weights):
    loading = Fingerprinting(weights.parent)
    first = loading.finish()
    weights.chmod(0o600)
    assert loading.finish() == first
    overwrite(weights, 7)
    with pytest.raises(SetupError, match=r"model\.safetensors was overwritten while"):
        loading.finish()
