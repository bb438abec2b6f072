"""A folder private to one server and its user, for its sockets and its models' small files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardline_checkpoint.errors import SetupError

LOCK = "shardline.lock"
LONGEST_PREFIX = 80  # bytes; a socket's whole path may have 107


@contextmanager
def run_folder(prefix: Path) -> Iterator[Path]:
    prefix = prefix.absolute()
    if len(bytes(prefix)) > LONGEST_PREFIX:
        raise SetupError(f"--shard-uds-path must be at most {LONGEST_PREFIX} bytes: {prefix}")
    try:
        _sweep(prefix)
        folder = Path(tempfile.mkdtemp(prefix=f"{prefix.name}-", dir=prefix.parent))
    except OSError as error:
        raise SetupError(f"--shard-uds-path {prefix}: {error.strerror}") from None
    try:
        # Locked before it gets its name, so that no sweep finds it free.
        with (folder / "new").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / LOCK)
            # systemd-tmpfiles leaves a locked folder alone, however old its files are.
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def advice_if_full(folder: Path) -> str:
    """To follow the cause of a shard's failure."""
    with suppress(OSError):
        room = os.statvfs(folder)
        if (room.f_blocks and not room.f_bavail) or (room.f_files and not room.f_favail):
            return f" (the socket folder {folder} is full: make room, or change --shard-uds-path)"
    return ""


def _sweep(prefix: Path) -> None:
    """Remove the folders of servers whose processes were all killed at once."""
    for folder in prefix.parent.iterdir():
        if folder.name.startswith(f"{prefix.name}-") and not folder.is_symlink():
            with suppress(OSError), (folder / LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
