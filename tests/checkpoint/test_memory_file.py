import errno
import os
from pathlib import Path

import pytest

from shardline_checkpoint.memory_file import memory_file


def test_it_needs_no_help_from_os_and_children_do_not_inherit_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(memory_file("notes"), "w+b", buffering=0) as file:
        file.write(b"kept")
        link = Path(f"/proc/self/fd/{file.fileno()}")
        assert link.read_bytes() == b"kept"
        assert str(link.readlink()) == "/memfd:notes (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_failure_has_its_cause():
    with pytest.raises(OSError, match="Invalid argument") as failure:
        memory_file("x" * 250)  # one more than Linux allows
    assert failure.value.errno == errno.EINVAL
