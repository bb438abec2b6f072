"""From --lora-adapters to folders on this host."""

from collections.abc import Callable
from pathlib import Path

from shardline_checkpoint.adapters.peft_config import CONFIG
from shardline_checkpoint.adapters.saved import WEIGHTS
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import from_home
from shardline_checkpoint.hub import fetch_files

LONGEST_NAME = 256


def parse_sources(text: str) -> dict[str, str]:
    """TGI's list of `id`, `id@revision` and `name=path`, as each name's source."""
    sources: dict[str, str] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, named, source = map(str.strip, entry.partition("="))
        if not named:
            name, source = _split_revision(entry)[0], entry
        check_name(name)
        if not source:
            raise SetupError(f"the adapter {name} needs a folder or a Hub id after its `=`")
        if sources.setdefault(name, source) != source:
            raise SetupError(f"two adapters are named {name}: give each its own, as in name=id")
    return sources


def with_folders_beside(text: str, beside: Callable[[Path], Path]) -> str:
    """The same list, where relative folders are those beside a config file."""
    entries = []
    for name, source in parse_sources(text).items():
        folder = beside(from_home(source))
        entries.append(f"{name}={folder if source[0] == '.' or folder.is_dir() else source}")
    return ",".join(entries) or text


def check_name(name: str) -> None:
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise SetupError(f"an adapter's name must have 1 to {LONGEST_NAME} printable characters")


def locate_adapter(source: str, cache_dir: Path | None) -> Path:
    """`source` is a folder, or a Hub id with an optional `@revision`, which is downloaded."""
    try:
        return _locate(*_split_revision(source), cache_dir)
    except (OSError, RuntimeError) as error:  # too long a name, no access, or an unknown ~user
        raise SetupError(f"Cannot look at {source}: {error}") from None


def _locate(place: str, revision: str | None, cache_dir: Path | None) -> Path:
    path = from_home(place)
    if path.is_dir() and revision is None:
        return path.resolve()
    if path.is_dir():
        raise SetupError(f"{path} is a folder, so it has no revisions. Leave out @{revision}.")
    if path.is_absolute() or path.exists() or place.startswith("."):
        raise SetupError(f"{path} is not a folder. An adapter is a folder or a Hub id.")
    return fetch_files(place, revision, cache_dir, [CONFIG, WEIGHTS])


def _split_revision(source: str) -> tuple[str, str | None]:
    """A path may have an @ of its own."""
    place, _, revision = source.rpartition("@")
    if not (place and revision) or from_home(source).exists():
        return source, None
    return place, revision
