"""From the place of a model's GGUF files to a folder that can be served.

The `gguf` package brings numpy, so it is imported only once a model has turned out to need it.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import has_weights, refuse_pointer
from shardline_checkpoint.gguf import names


def is_gguf(path: Path) -> bool:
    """Ollama keeps its files under their digests, with no suffix."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix == names.SUFFIX or file.read(4) == b"GGUF"
    return path.suffix == names.SUFFIX and path.is_file()


def wants_gguf(available: Collection[str], tag: str | None) -> bool:
    """Without a tag, ordinary weights come first."""
    return tag is not None or (not has_weights(available) and bool(names.models(available)))


def files_in(folder: Path) -> list[str]:
    """Repositories keep a split model in a folder of its own."""
    paths = (*folder.glob(f"*{names.SUFFIX}"), *folder.glob(f"*/*{names.SUFFIX}"))
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def from_disk(folder: Path, files: Sequence[str]) -> Path:
    from shardline_checkpoint.gguf.folder import write_folder
    from shardline_checkpoint.gguf.header import Source

    paths = [folder.resolve() / name for name in files]
    for path in paths:
        if not path.is_file():
            raise SetupError(f"{path} is missing. It is one of the model's {len(files)} parts.")
        refuse_pointer(path)
    return write_folder({path: Source.on_disk(path) for path in paths})


def from_the_hub(repository: str, snapshot: Path, files: Sequence[str]) -> Path:
    """`snapshot` is the commit's folder in the cache. Of a file that it lacks, the head is read."""
    from shardline_checkpoint.gguf.folder import write_folder
    from shardline_checkpoint.gguf.header import Source
    from shardline_checkpoint.gguf.remote import on_the_hub

    def source(name: str) -> Source:
        if (snapshot / name).is_file():
            return Source.on_disk(snapshot / name)
        return on_the_hub(repository, snapshot.name, name)

    return write_folder({snapshot / name: source(name) for name in files})
