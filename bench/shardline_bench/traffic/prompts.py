"""Where prompts come from: made up, or read from a file as people save them."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardline_bench.traffic.sample import LoadError

# Each is one token, with its leading space, in every common vocabulary.
_WORDS = """the of and to in is that for it as with was on be by at this from or have an they which
one you had but not what all were we when your can said there use each she do how their if will up
other about out many then them these so some her would make like him into time has look two more
write go see number no way could people my than first water been call who oil its now find long down
day did get come made may part over new sound take only little work know place year live me back
give most very after thing our just name good man think say great where help much before line"""
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_TEXT_KEYS = ("prompt", "text", "input", "inputs", "text_input", "question")
_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "output_tokens")


class Prompt(NamedTuple):
    content: str | list[int] | list[dict[str, Any]]  # text, token ids or chat messages
    max_tokens: int | None = None


def synthetic(rng: random.Random, tokens: int, prefix_tokens: int) -> Iterator[Prompt]:
    """Random words. Only the first `prefix_tokens` of them are the same in every prompt."""
    words = _WORDS.split()
    prefix = rng.choices(words, k=prefix_tokens)
    while True:
        yield Prompt(" ".join(prefix + rng.choices(words, k=tokens - prefix_tokens)))


def read_prompts(path: Path, encoding: str | None = None) -> list[Prompt]:
    """A prompt on each line, or JSON records: strings, or objects with a prompt or messages."""
    if path.suffix.lower() in _TABLE_SUFFIXES:  # its heading and columns would pass for prompts
        raise LoadError(f"{path} is a table: save its prompts as .txt, one a line, or as .jsonl")
    try:
        text = _decode(path.read_bytes(), encoding)
        is_json = path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text)
        lines = filter(None, map(str.strip, text.split("\n")))
        prompts = list(_records(text) if is_json else map(Prompt, lines))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError) as error:
        raise LoadError(f"{path}: {error}") from None
    if not prompts:
        raise LoadError(f"{path} holds no prompts")
    return prompts


def _decode(raw: bytes, encoding: str | None) -> str:
    """With every kind of line end made one, and without the marks that editors add."""
    encoding = encoding or _encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n|\r|\n", raw[: error.start].decode(encoding, "replace")))
        raise ValueError(
            f"line {line} is not {encoding}: save the file as UTF-8, or name its encoding, "
            "as in --encoding cp1252"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL: remove it, or name the file's --encoding")
    text = re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")
    return re.sub(r"(?m)^\ufeff+", "", text)  # files that were joined have a mark each


def _encoding_of(raw: bytes) -> str:
    if (encoding := json.detect_encoding(raw)) in ("utf-8-sig", "utf-16", "utf-32"):
        return encoding
    # With no mark json goes by the first character, which in a prompt need not be ASCII. UTF-16
    # has many zeros, all on one side.
    excess = raw[1::2].count(0) - raw[::2].count(0)
    return "utf-8" if 8 * abs(excess) <= len(raw) else "utf-16-le" if excess > 0 else "utf-16-be"


def _records(text: str) -> Iterator[Prompt]:
    """JSON Lines, or the same records indented or in an array."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[^\s,]")
    position = 0
    while start := gap.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
        is_array = isinstance(value, list)
        for number, record in enumerate(value if is_array else [value], 1):
            try:
                yield _prompt(record)
            except ValueError as error:
                which = f"record {number} of the array" if is_array else "the record"
                line = text.count("\n", 0, start.start()) + 1
                raise ValueError(f"{which} at line {line} {error}") from None


def _prompt(record: object) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError("must be a string or an object")
    if isinstance(record.get("body"), dict):  # a line of an OpenAI batch file
        record = record["body"]
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    length = next((fields[key] for key in _LENGTH_KEYS if key in fields), None)
    if length is not None and not re.fullmatch(r"[1-9]\d*(\.0*)?", str(length)):
        raise ValueError(f"asks for {length!r} tokens, which must be a whole number above 0")
    content = next((fields[key] for key in ("messages", *_TEXT_KEYS) if key in fields), None)
    kinds = set(map(type, content)) if isinstance(content, list) else {type(content)}
    allowed = {dict} if "messages" in fields else {int} if isinstance(content, list) else {str}
    if not content or kinds != allowed:
        keys = ", ".join(_TEXT_KEYS)
        raise ValueError(f"needs a list of `messages`, or text or token ids under one of: {keys}")
    return Prompt(content, length and int(float(length)))
