"""Identifies a checkpoint's weights by a digest of all their bytes."""

import fcntl
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from shardline_checkpoint.encoders import module_folders
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import local_weight_files, tensor_places

PART_BYTES = 64 << 20  # hashed apart, so that one large file can use every core
_READ_BYTES = 1 << 20
_MOST_THREADS = 16
_DIGEST_BYTES = 32


class Stamp(NamedTuple):
    """Any write changes it. So do a deletion and a change of owner, which leave `modified`."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)  # noqa: PTH116
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)

    def was_written_since(self, earlier: "Stamp") -> bool:
        return self._replace(changed=earlier.changed) != earlier


def all_weight_files(folder: Path) -> list[Path]:
    """The model's own, and those of an embedding model's head."""
    files = local_weight_files(folder)
    for module in module_folders(folder):
        with suppress(SetupError, OSError):  # most modules have no weights
            files += local_weight_files(module)
    return files


def fingerprint(folder: Path) -> str:
    digest = sha256(repr(sorted(tensor_places(folder).items())).encode())
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        for path in all_weight_files(folder):
            digest.update(_remembered_digest(path, pool))
    return digest.hexdigest()


class Fingerprinting:
    """Make one before loading the weights. It reads them meanwhile, on threads of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps = {path: Stamp.of(path) for path in all_weight_files(folder)}
        self._result: Future[str] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def finish(self) -> str:
        """The fingerprint of what was loaded. Raises SetupError if a file changed meanwhile."""
        found = self._result.result()
        touched = [path for path, before in self._stamps.items() if Stamp.of(path) != before]
        written = [path for path in touched if Stamp.of(path).was_written_since(self._stamps[path])]
        if written or (touched and fingerprint(self._folder) != found):
            raise SetupError(f"{(written or touched)[0]} was overwritten while it was loading.")
        return found

    def _run(self) -> None:
        try:
            self._result.set_result(fingerprint(self._folder))
        except Exception as error:
            self._result.set_exception(error)


def _remembered_digest(path: Path, pool: ThreadPoolExecutor) -> bytes:
    """A large file is read once on each host. The other ranks wait, and later starts look it up."""
    stamp = Stamp.of(path)
    with ExitStack() as stack:
        note = None
        if stamp.size > PART_BYTES:
            with suppress(OSError, RuntimeError):  # with no cache, each rank reads for itself
                cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
                place = cache / "shardline" / "digests" / "-".join(map(str, stamp))
                place.parent.mkdir(parents=True, exist_ok=True)
                note = stack.enter_context(place.open("ab+", buffering=0))
                fcntl.flock(note, fcntl.LOCK_EX)
                if len(known := os.pread(note.fileno(), 2 * _DIGEST_BYTES, 0)) == _DIGEST_BYTES:
                    return known
        parts = pool.map(partial(_part_digest, path), range(0, stamp.size, PART_BYTES))
        digest = sha256(b"".join(parts)).digest()
        if note and Stamp.of(path) == stamp:
            with suppress(OSError):
                note.truncate(0)
                note.write(digest)
        return digest


def _part_digest(path: Path, start: int) -> bytes:
    digest = sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(PART_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
