"""Identifies a checkpoint's weights by a digest of all their bytes."""

import fcntl
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from shardline_checkpoint.encoders import module_folders
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import local_weight_files, tensor_places

DIGESTS = ".digests"  # a folder that the launcher makes in its private view of a checkpoint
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


def fingerprint(folder: Path, files: Sequence[Path] = ()) -> str:
    """Of those files, or else of the checkpoint's weights."""
    digest = sha256(b"" if files else repr(sorted(tensor_places(folder).items())).encode())
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        for path in files or all_weight_files(folder):
            digest.update(_remembered_digest(path, folder, pool))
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


def _remembered_digest(path: Path, folder: Path, pool: ThreadPoolExecutor) -> bytes:
    """One rank reads the file while the others wait. Restarts and later starts look it up."""
    stamp = Stamp.of(path)
    with ExitStack() as stack:
        digest, blanks = b"", []
        for place in _places(folder, stamp):
            with suppress(OSError):
                note = stack.enter_context(_open_note(place / "-".join(map(str, stamp))))
                fcntl.flock(note, fcntl.LOCK_EX if note.writable() else fcntl.LOCK_SH)
                if len(known := os.pread(note.fileno(), 2 * _DIGEST_BYTES, 0)) == _DIGEST_BYTES:
                    digest = known
                    break
                blanks.append(note)
        if not digest:
            parts = pool.map(partial(_part_digest, path), range(0, stamp.size, PART_BYTES))
            digest = sha256(b"".join(parts)).digest()
        for note in blanks if Stamp.of(path) == stamp else ():
            with suppress(OSError):
                note.truncate(0)
                note.write(digest)
        return digest


def _places(folder: Path, stamp: Stamp) -> Iterator[Path]:
    """Where a digest is kept: for as long as the server runs, and then for later starts."""
    if (folder / DIGESTS).is_dir():
        yield folder / DIGESTS
    if stamp.size > PART_BYTES:
        with suppress(RuntimeError):  # a user may have no home
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            yield cache / "shardline" / "digests"


def _open_note(path: Path) -> FileIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab+", buffering=0)
    except OSError:  # a read-only cache may have the digest
        return path.open("rb", buffering=0)


def _part_digest(path: Path, start: int) -> bytes:
    digest = sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(PART_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
