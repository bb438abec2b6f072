"""Finds a checkpoint, in a folder or on the Hub. Weights are fetched apart from the small files,
so that a model which cannot run is refused before its download."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.files import local_weight_files, weight_files

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_TEMPLATES = "additional_chat_templates"
# The pooling and the head of a sentence-transformers checkpoint.
_MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


@dataclass(frozen=True)
class Download:
    """Weights that may not be in the cache yet."""

    model_id: str
    files: tuple[str, ...]
    cache_dir: Path | None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    sha: str | None = None
    pipeline_tag: str | None = None
    download: Download | None = None


def locate(model_id: str, revision: str | None, cache_dir: Path | None) -> Checkpoint:
    folder = Path(model_id).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise SetupError(f"{folder} is a folder, so it has no revisions. Leave out --revision.")
        local_weight_files(folder)
        return Checkpoint(folder.resolve())
    if folder.is_absolute() or folder.is_file() or model_id.startswith("."):
        raise SetupError(f"{folder} is not a folder. --model-id takes a folder or a Hub id.")
    with _explained(model_id, revision):
        try:
            info = hub.model_info(model_id, revision=revision, timeout=30)
        except (errors.HFValidationError, errors.RevisionNotFoundError):
            raise
        except Exception as error:  # offline, unreachable or refused: the cache may still serve
            return _cached(model_id, revision, cache_dir, error)
        names = [file.rfilename for file in info.siblings or []]
        with disable_progress_bars():
            folder = _fetch(model_id, revision, cache_dir, list(filter(_is_small, names)))
    files = (*weight_files(folder, names), *filter(_MODULE_FILE.fullmatch, names))
    download = Download(model_id, files, cache_dir)
    return Checkpoint(folder, folder.name, info.pipeline_tag, download)


def download_weights(checkpoint: Checkpoint) -> None:
    """Fetch what the cache lacks, with a progress bar."""
    if (download := checkpoint.download) is None:
        return
    if missing := [name for name in download.files if not (checkpoint.folder / name).is_file()]:
        with _explained(download.model_id, checkpoint.sha):
            _fetch(download.model_id, checkpoint.sha, download.cache_dir, missing)


def _is_small(name: str) -> bool:
    if _MODULE_FILE.fullmatch(name):
        return name.endswith(".json")
    return name.endswith(_SMALL_SUFFIXES) and name.rpartition("/")[0] in ("", _TEMPLATES)


def _fetch(model_id: str, revision: str | None, cache_dir: Path | None, names: list[str]) -> Path:
    folder = hub.snapshot_download(
        model_id, revision=revision, cache_dir=cache_dir, allow_patterns=names
    )
    return Path(folder)


def _cached(
    model_id: str, revision: str | None, cache_dir: Path | None, why: Exception
) -> Checkpoint:
    config = hub.try_to_load_from_cache(model_id, "config.json", cache_dir, revision)
    if not isinstance(config, str):
        raise why
    folder = Path(config).parent
    try:
        local_weight_files(folder)
    except SetupError:
        raise why from None
    return Checkpoint(folder, folder.name)


@contextmanager
def _explained(model_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SetupError(_explain(error, model_id, revision)) from None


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
