"""Writes the small files that a GGUF model would have as an ordinary checkpoint."""

import json
import os
import tempfile
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import GGUF_INDEX, private_folder
from shardline_checkpoint.gguf.config import model_config
from shardline_checkpoint.gguf.header import Source
from shardline_checkpoint.gguf.model import GgufModel
from shardline_checkpoint.gguf.names import SUFFIX
from shardline_checkpoint.gguf.tokenizer import TOKENIZER_FILES, tokenizer_files


def write_folder(sources: Mapping[Path, Source]) -> Path:
    """The folder links to each file's place on the disk, where it need not have arrived yet.

    Its name follows from all that goes into it, so a later start can use it again.
    """
    model = GgufModel(list(sources.values()))
    config = model_config(model)
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = sha256(repr([config, code, *sources]).encode()).hexdigest()[:16]
    links = {path.name.removesuffix(SUFFIX) + SUFFIX: path for path in sources}
    # The index goes by part and not by tensor, since the first part may hold only metadata.
    files = {"config.json": config, GGUF_INDEX: {"weight_map": dict(enumerate(links))}}
    try:
        home = private_folder(Path(tempfile.gettempdir(), f"shardline.gguf-{os.getuid()}"))
        folder = home / key
        if not all((folder / name).is_file() for name in TOKENIZER_FILES):
            files |= tokenizer_files(model.metadata)  # this takes seconds for Gemma
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as draft:  # another server may be reading
            for name, values in files.items():
                Path(draft, name).write_text(json.dumps(values))
            for name, path in links.items():
                Path(draft, name).symlink_to(path)
            for name in (*files, *links):
                Path(draft, name).replace(folder / name)
    except OSError as error:
        raise SetupError(
            f"Cannot write the config and the tokenizer of {model.name} to a temporary folder: "
            f"{error.strerror}. Set TMPDIR to a folder with room for them."
        ) from None
    return folder
