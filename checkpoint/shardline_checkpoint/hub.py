"""Finds a checkpoint, in a folder or on the Hub. Weights are fetched apart from the small files,
so that a model which cannot run is refused before its download."""

import glob
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.files import (
    MODULE_FILE,
    from_home,
    is_small,
    local_names,
    passed_over,
    refuse_pointer,
    weight_files,
)
from shardline_checkpoint.gguf.locate import files_in, from_disk, from_the_hub, is_gguf, wants_gguf
from shardline_checkpoint.gguf.names import choose, parts
from shardline_checkpoint.hub_cache import HubCache
from shardline_checkpoint.onnx.locate import choose_graph, graphs_in, is_onnx

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0)
LONGEST_RETRY_AFTER = 60.0  # seconds
_BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Download:
    """Weights that may not be in the cache yet."""

    model_id: str
    files: tuple[str, ...]
    cache_dir: Path | None
    revision: str | None = None
    tag: str | None = None

    @property
    def cache(self) -> HubCache:
        return HubCache(self.model_id, self.revision, self.cache_dir, self.tag)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    sha: str | None = None
    pipeline_tag: str | None = None
    download: Download | None = None
    graph: str | None = None  # the ONNX file in the folder, if that is the model

    def missing_files(self) -> list[str]:
        if (download := self.download) is None:
            return []
        snapshot = download.cache.snapshot(self.sha or "")
        return [name for name in download.files if not (snapshot / name).is_file()]


def locate(model_id: str, revision: str | None, cache_dir: Path | None) -> Checkpoint:
    """`model_id` may end in a tag, such as `:Q4_K_M`, that chooses a GGUF or ONNX file."""
    model_id, tag = _split_tag(model_id)
    path = from_home(model_id)
    if is_on_disk(path):
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise SetupError(f"{path} is a {kind}, so it has no revisions. Leave out --revision.")
        return _on_disk(path, tag)
    if path.is_absolute() or path.is_file() or model_id.startswith("."):
        raise SetupError(
            f"{path} is not a folder, or a GGUF or ONNX file. "
            "--model-id takes one of those, or a Hub id."
        )
    cache = cached = None
    try:
        cached = (cache := HubCache(model_id, revision, cache_dir, tag)).complete_copy()
        ask = partial(_from_the_hub, Download(model_id, (), cache_dir, revision, tag))
        return _retrying(ask, RETRY_SECONDS[:1] if cached else RETRY_SECONDS)
    except SetupError:
        raise
    except Exception as error:  # offline, unreachable or refused: the cache may still serve
        if not (cache and cached) or isinstance(error, errors.RevisionNotFoundError):
            message = _explain(error, model_id, revision)
            with suppress(OSError):  # the cache itself may be the fault
                if cache and not cached and (lacking := cache.lacking()):
                    message += f" The copy in the cache lacks {', '.join(lacking)}."
            raise SetupError(message) from None
        log.warning(
            "Serving commit %s of %s from the cache, though there may be a newer one: %s",
            *(cached.name, model_id, first_line(error)),
        )
        if graph := cache.graph(cached):
            return Checkpoint(cached, cached.name, graph=graph)
        files = cache.gguf_files(cached)
        return Checkpoint(from_disk(cached, files) if files else cached, cached.name)


def fetch_files(
    model_id: str, revision: str | None, cache_dir: Path | None, names: list[str]
) -> Path:
    """The folder with those of the files that the repository has."""
    try:
        return _retrying(partial(_fetch, model_id, revision, cache_dir, names), RETRY_SECONDS)
    except Exception as error:
        raise SetupError(_explain(error, model_id, revision)) from None


def is_on_disk(model_id: Path) -> bool:
    path = Path(_split_tag(str(model_id))[0])
    return path.is_dir() or is_gguf(path) or is_onnx(path)


def _split_tag(model_id: str) -> tuple[str, str | None]:
    """A path may have a colon of its own."""
    place, _, tag = model_id.rpartition(":")
    if not (place and tag) or from_home(model_id).exists():
        return model_id, None
    return place, tag


def download_weights(checkpoint: Checkpoint) -> None:
    """Fetch what the cache lacks, with a progress bar."""
    if (download := checkpoint.download) is None or checkpoint.sha is None:
        return
    model_id, cache_dir = download.model_id, download.cache_dir
    try:
        if missing := checkpoint.missing_files():
            _retrying(partial(_fetch, model_id, checkpoint.sha, cache_dir, missing), RETRY_SECONDS)
    except Exception as error:
        message = _explain(error, model_id, checkpoint.sha)
        if older := download.cache.complete_copy():
            message += f" An older copy is in the cache: --revision {older.name} serves it."
        raise SetupError(message) from None
    download.cache.mark_complete(checkpoint.sha)


def _on_disk(path: Path, tag: str | None) -> Checkpoint:
    if not path.is_dir():
        if tag is not None:
            raise SetupError(
                f"{path} is one file, so there is nothing to choose. Leave out :{tag}."
            )
        if is_onnx(path):
            return Checkpoint(path.parent.resolve(), graph=path.name)
        return Checkpoint(from_disk(path.parent, parts(path.name)))
    names = local_names(path)
    if graph := choose_graph(str(path), {*names, *graphs_in(path)}, tag):
        return Checkpoint(path.resolve(), graph=graph)
    if wants_gguf(available := {*names, *files_in(path)}, tag):
        return Checkpoint(from_disk(path, choose(str(path), available, tag)))
    for name in (*_choose_weights(path, names), "tokenizer.json"):
        refuse_pointer(path / name)
    return Checkpoint(path.resolve())


def _from_the_hub(asked: Download) -> Checkpoint:
    model_id, revision = asked.model_id, asked.revision
    info = hub.model_info(model_id, revision=revision, timeout=30)
    names = [file.rfilename for file in info.siblings or []]
    graph = choose_graph(model_id, names, asked.tag)
    gguf = choose(model_id, names, asked.tag) if not graph and wants_gguf(names, asked.tag) else []
    # A graph is its own config, so it cannot wait.
    first = [graph] if graph else [] if gguf else list(filter(is_small, names))
    with disable_progress_bars():  # with no files, this still records the commit and its listing
        snapshot = _fetch(model_id, revision, asked.cache_dir, first)
    if snapshot.name != info.sha:  # the Hub failed in between, or the branch has just moved
        raise ConnectionError(f"the files of commit {info.sha} did not arrive")
    if graph:
        return Checkpoint(snapshot, info.sha, info.pipeline_tag, asked, graph)
    folder = from_the_hub(model_id, snapshot, gguf) if gguf else snapshot
    files = gguf or [*_choose_weights(folder, names), *filter(MODULE_FILE.fullmatch, names)]
    return Checkpoint(folder, info.sha, info.pipeline_tag, replace(asked, files=tuple(files)))


def _choose_weights(folder: Path, available: Collection[str]) -> list[str]:
    weights = weight_files(folder, available)
    for name in passed_over(available, weights):
        log.warning("%s is ignored: the weights are those of %s", folder / name, ", ".join(weights))
    return weights


def _fetch(model_id: str, revision: str | None, cache_dir: Path | None, names: list[str]) -> Path:
    folder = hub.snapshot_download(
        model_id,
        revision=revision,
        cache_dir=cache_dir,
        allow_patterns=list(map(glob.escape, names)),
    )
    return Path(folder)


def _retrying(call: Callable[[], T], pauses: tuple[float, ...]) -> T:
    """The Hub's client retries a file, but not the questions that come before it."""
    for pause in pauses:
        try:
            return call()
        except Exception as error:
            if (asked := _retry_after(error)) is None:
                raise
            seconds = max(pause, min(asked, LONGEST_RETRY_AFTER))
            log.warning("Asking the Hub again in %g s: %s", seconds, first_line(error))
            time.sleep(seconds)
    return call()


def _retry_after(error: BaseException | None) -> float | None:
    """The seconds that a busy Hub asks for, or None if asking again is of no use."""
    while error is not None:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _BUSY:
            header = error.response.headers.get("Retry-After", "")
            return float(header) if header.isdecimal() else 0.0
        if type(error) is ConnectionError:
            return 0.0
        error = error.__cause__
    return None


def _explain(error: Exception, model_id: str, revision: str | None) -> str:
    match error:
        case errors.HFValidationError():
            return f"{model_id!r} is neither a folder nor a Hub id such as owner/name."
        case errors.GatedRepoError():
            return (
                f"{model_id} is gated. Accept its terms on its Hub page, and set HF_TOKEN to a "
                "token of that account."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{model_id} is neither a folder nor a model on the Hub. Check the spelling; if "
                "the model is private, set HF_TOKEN to a token that can read it."
            )
        case errors.RevisionNotFoundError():
            return (
                f"{model_id} has no revision {revision!r}. Give --revision a branch, tag or commit."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{model_id} is not wholly in the cache, and HF_HUB_OFFLINE forbids a download. "
                "Unset it, or point --huggingface-hub-cache at a cache that has the model."
            )
        case OSError(errno=int(), filename=str() as path):
            return (
                f"Cannot store {model_id} at {path}: {error.strerror}. "
                "Point --huggingface-hub-cache at a writable folder with room for it."
            )
    return (
        f"Cannot download {model_id} ({first_line(error)}). "
        "Check the network, HF_TOKEN and the free space, or give --model-id a folder."
    )
