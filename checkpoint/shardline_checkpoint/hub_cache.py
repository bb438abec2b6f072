"""Complete copies of a model in the Hub's cache, for when the Hub fails."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import MODULE_FILE, is_small, local_names, local_weight_files
from shardline_checkpoint.gguf.locate import files_in, wants_gguf
from shardline_checkpoint.gguf.names import choose

# Small files without which a model would start, and answer differently.
_NEEDED = re.compile(
    r"(\w+_)?config\.json|config_sentence_transformers\.json|modules\.json|tekken\.json"
    r"|tokenizer\.json|chat_template\.\w+|additional_chat_templates/.*"
)


class HubCache:
    """Of one revision of one model. `tag` chooses among a repository's GGUF files."""

    def __init__(
        self, model_id: str, revision: str | None, cache_dir: Path | None, tag: str | None = None
    ) -> None:
        self._model_id = model_id
        self._tag = tag
        self._revision = revision or "main"
        self._root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        self._repository = self._root / repo_folder_name(repo_id=model_id, repo_type="model")
        # The Hub's client moves a revision's ref before it downloads. This moves afterwards.
        self._last_complete = self._repository / "complete" / quote(self._revision, safe="")

    def complete_copy(self) -> Path | None:
        """The latest one that the revision has stood for."""
        return next(filter(self._is_complete, map(self.snapshot, self._commits())), None)

    def snapshot(self, commit: str) -> Path:
        return self._repository / "snapshots" / commit

    def gguf_files(self, folder: Path) -> list[str]:
        """Those that the tag means in a snapshot. Empty if its ordinary weights are meant."""
        available = self._listing(folder) or [*local_names(folder), *files_in(folder)]
        wanted = wants_gguf(available, self._tag)
        return choose(self._model_id, available, self._tag) if wanted else []

    def mark_complete(self, commit: str) -> None:
        with suppress(OSError):  # a cache may be read-only
            self._last_complete.parent.mkdir(exist_ok=True)
            self._last_complete.write_text(commit)

    def _commits(self) -> Iterator[str]:
        if REGEX_COMMIT_HASH.fullmatch(self._revision):
            yield self._revision
            return
        refs = self._repository / "refs"
        for path in (refs / self._revision, self._last_complete):
            if path.is_file():
                yield path.read_text().strip()
        # Another program filled the cache. Where it knows two branches, a copy may be of either.
        if [path for path in refs.rglob("*") if path.is_file()] == [refs / self._revision]:
            folders = self._repository.glob("snapshots/*")
            yield from (f.name for f in sorted(folders, key=lambda f: -f.stat().st_mtime))

    def _is_complete(self, folder: Path) -> bool:
        try:
            if files := self.gguf_files(folder):
                return all((folder / name).is_file() for name in files)
            local_weight_files(folder)
        except (SetupError, OSError):
            return False
        return all(
            (folder / name).is_file()
            for name in self._listing(folder) or ["config.json"]
            if (is_small(name) and _NEEDED.fullmatch(name))
            or (MODULE_FILE.fullmatch(name) and not name.endswith(".bin"))
        )

    def _listing(self, folder: Path) -> list[str]:
        """All the commit's files, if the cache knows them."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(
                self._model_id, revision=folder.name, cache_dir=self._root
            )
            return [file.path for file in tree]
        return []
