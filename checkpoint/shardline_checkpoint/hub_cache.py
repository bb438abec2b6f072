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
from shardline_checkpoint.files import MODULE_FILE, from_home, local_names, local_weight_files
from shardline_checkpoint.gguf.locate import files_in, wants_gguf
from shardline_checkpoint.gguf.names import choose
from shardline_checkpoint.onnx.locate import choose_graph, graphs_in

# Small files without which a model would start, and answer differently.
_NEEDED = re.compile(
    r"(generation_|tokenizer_|sentence_bert_)?config\.json|config_sentence_transformers\.json"
    r"|modules\.json|chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja"
    r"|(hf_quant|quantize|quant)_config\.json"
)
_VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model")  # only the first is read
_OLDER_TOKENIZER = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")


class HubCache:
    """Of one revision of one model. `tag` chooses among a repository's GGUF or ONNX files."""

    def __init__(
        self, model_id: str, revision: str | None, cache_dir: Path | None, tag: str | None = None
    ) -> None:
        self._model_id = model_id
        self._tag = tag
        self._revision = revision or "main"
        self._root = from_home(cache_dir or constants.HF_HUB_CACHE).resolve()
        self._repository = self._root / repo_folder_name(repo_id=model_id, repo_type="model")
        # The Hub's client moves a revision's ref before it downloads. This moves afterwards.
        self._last_complete = self._repository / "complete" / quote(self._revision, safe="")

    def complete_copy(self) -> Path | None:
        """The latest one that the revision has stood for."""
        return next((f for f in map(self.snapshot, self._commits()) if not self._lacks(f)), None)

    def lacking(self) -> list[str]:
        """What keeps the latest copy from being complete. Empty if there is no copy at all."""
        folder = next(filter(Path.is_dir, map(self.snapshot, self._commits())), None)
        return self._lacks(folder) if folder else []

    def snapshot(self, commit: str) -> Path:
        return self._repository / "snapshots" / commit

    def gguf_files(self, folder: Path) -> list[str]:
        """Those that the tag means in a snapshot. Empty if its ordinary weights are meant."""
        available = self._listing(folder) or [*local_names(folder), *files_in(folder)]
        wanted = wants_gguf(available, self._tag)
        return choose(self._model_id, available, self._tag) if wanted else []

    def graph(self, folder: Path) -> str | None:
        """The ONNX file that is meant in a snapshot, if one is."""
        available = self._listing(folder) or [*local_names(folder), *graphs_in(folder)]
        return choose_graph(self._model_id, available, self._tag)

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

    def _lacks(self, folder: Path) -> list[str]:
        try:
            graph = self.graph(folder)
            if files := [graph] if graph else self.gguf_files(folder):
                return [name for name in files if not (folder / name).is_file()]
            local_weight_files(folder)
        except (SetupError, OSError):
            return ["weights"]
        listing = self._listing(folder) or ["config.json"]
        needed = [name for name in _VOCABULARIES if name in listing][:1]
        if "tokenizer.json" not in listing:
            needed += (name for name in _OLDER_TOKENIZER if name in listing)
        needed += filter(_NEEDED.fullmatch, listing)
        needed += (name for name in listing if MODULE_FILE.fullmatch(name) and ".bin" not in name)
        return [name for name in needed if not (folder / name).is_file()]

    def _listing(self, folder: Path) -> list[str]:
        """All the commit's files, if the cache knows them."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(
                self._model_id, revision=folder.name, cache_dir=self._root
            )
            return [file.path for file in tree]
        return []
