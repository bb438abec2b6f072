"""Reads the files that flags name: keys, certificates and the config file."""

import json
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import read_json


def read_file(flag: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"{flag} {path}: {error.strerror}") from None


def read_pem(flag: str, path: Path) -> bytes:
    """An empty file must not turn TLS off."""
    data = read_file(flag, path)
    if b"-----BEGIN " not in data:
        raise SetupError(f"{flag} {path} is not in PEM form")
    return data


def read_text(flag: str, path: Path) -> str:
    """As editors save it, Windows' included."""
    data = read_file(flag, path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise SetupError(f"{flag} {path} is neither UTF-8 nor UTF-16") from None


def read_keys(flag: str, path: Path | None, may_be_empty: bool = False) -> tuple[str, ...]:
    """One a line, without blank lines and comments."""
    if path is None:
        return ()
    lines = map(str.strip, read_text(flag, path).splitlines())
    keys = tuple(line for line in lines if line and not line.startswith("#"))
    if not (keys or may_be_empty):  # an empty file must not leave the server open
        raise SetupError(f"{flag} {path} holds no key")
    return keys


def read_vocabulary(folder: Path) -> dict[str, int]:
    """Empty if there is no tokenizer.json, as in a trainer's checkpoint."""
    path = folder / "tokenizer.json"
    model = read_json(path).get("model") if path.is_file() else None
    vocabulary = model.get("vocab") or {} if isinstance(model, dict) else {}
    if isinstance(vocabulary, list):  # of pieces with their scores
        return {piece: number for number, (piece, _) in enumerate(vocabulary)}
    return dict(vocabulary)
