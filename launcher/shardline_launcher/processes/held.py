"""A private view of a checkpoint, which keeps the bytes that the server started with.

Small files are copied into it. Weights are held open and linked through /proc, where an open file
can still be read after its name has been deleted or given to another.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardline_checkpoint.encoders import module_folders
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import is_small, local_names, passed_over
from shardline_checkpoint.fingerprint import DIGESTS, Stamp, all_weight_files
from shardline_launcher.processes.descriptors import raise_file_limit

log = logging.getLogger(__name__)

LARGEST_COPY = 64 << 20  # bytes; a larger text file is data that lies beside the model


class HeldCheckpoint:
    """A process can read the weights in `folder` if it has inherited `descriptors`."""

    def __init__(self, source: Path, folder: Path, only: Sequence[str] | None = None) -> None:
        """`only` names all the files of a model that is not a checkpoint of transformers'."""
        self._only = only
        self.source = source
        self.folder = folder
        self._open: dict[Path, tuple[int, Stamp]] = {}

    @property
    def descriptors(self) -> tuple[int, ...]:
        return tuple(descriptor for descriptor, _ in self._open.values())

    def copy_small_files(self) -> None:
        try:
            (self.folder / DIGESTS).mkdir(parents=True, exist_ok=True)
            for path in self._small_files() if self._only is None else ():
                if path.stat().st_size <= LARGEST_COPY and os.access(path, os.R_OK):
                    shutil.copyfile(path, self._place(path))
                else:
                    self._place(path).symlink_to(path)
        except OSError as error:
            raise SetupError(
                f"Cannot copy the config and the tokenizer to {self.folder}: {error.strerror}. "
                "Make room there, or move it with --shard-uds-path (under torchrun, TMPDIR)."
            ) from None

    def hold_weights(self) -> None:
        """Once they have been downloaded. A second call changes nothing."""
        if self._open:
            return
        raise_file_limit()
        only = self._only
        files = all_weight_files(self.source) if only is None else [self.source / n for n in only]
        for path in files:
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except PermissionError:
                raise SetupError(
                    f"This user may not read {path}. Change its permissions."
                ) from None
            self._open[path] = descriptor, Stamp.of(descriptor)
        self.link_through("self")
        names = [path.name for path in files]
        for name in passed_over(local_names(self.source), names):
            (self.folder / name).unlink(missing_ok=True)

    def close(self, keep_small_files: bool) -> None:
        for path, (descriptor, _) in self._open.items():
            self._place(path).unlink(missing_ok=True)
            os.close(descriptor)
        self._open.clear()
        if not keep_small_files:
            shutil.rmtree(self.folder, ignore_errors=True)

    def link_through(self, process: str) -> None:
        """`process` is the entry in /proc that has the descriptors."""
        for path, (descriptor, _) in self._open.items():
            self._place(path).unlink(missing_ok=True)
            self._place(path).symlink_to(f"/proc/{process}/fd/{descriptor}")

    def warn_of_writes(self) -> None:
        for path, (descriptor, stamp) in self._open.items():
            with suppress(OSError):  # the shard reports a file that can no longer be read
                if Stamp.of(descriptor).was_written_since(stamp):
                    log.warning(
                        "%s was written in place after the server started. New shards will serve "
                        "only if its bytes are the same as they were.",
                        path,
                    )

    def in_source_terms(self, message: str) -> str:
        return message.replace(str(self.folder), str(self.source))

    def _small_files(self) -> Iterator[Path]:
        for pattern in ("*", "additional_chat_templates/*"):
            for path in self.source.glob(pattern):
                if is_small(str(path.relative_to(self.source))) and path.is_file():
                    yield path
        for module in module_folders(self.source):
            yield from module.glob("*.json")

    def _place(self, path: Path) -> Path:
        place = self.folder / path.relative_to(self.source)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place
