"""Which of the GGUF files in a folder or a repository a tag such as Q4_K_M means."""

import re
from collections.abc import Collection, Iterable

from shardline_checkpoint.errors import SetupError

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_NO_MODEL = re.compile(r"mmproj|imatrix(_\w+)?\.gguf$")  # a vision tower; a quantiser's statistics


def parts(name: str) -> list[str]:
    """All the files of a model, given any of them."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}{SUFFIX}" for i in range(int(match[2]) or 1)]


def models(available: Iterable[str]) -> list[str]:
    """The first file of each."""
    files = (name for name in available if name.endswith(SUFFIX))
    return sorted({parts(name)[0] for name in files if not _NO_MODEL.search(_base(name))})


def choose(where: str, available: Collection[str], tag: str | None) -> list[str]:
    """The files of one model. `where` is the repository or the folder, as --model-id names it."""
    if not (candidates := models(available)):
        raise SetupError(f"{where} has no GGUF model, so leave out :{tag}.")
    if len(found := candidates if tag is None else _matching(candidates, tag)) != 1:
        tags = [_shortest_tag(name, candidates) for name in found or candidates]
        example = next((each for each in tags if each.upper() == "Q4_K_M"), tags[0])
        count = f"{len(found)} GGUF models" if found else "no GGUF model"
        raise SetupError(
            f"{where} has {count}{'' if tag is None else f' tagged {tag}'}. "
            f"Choose one, as in --model-id {where}:{example}. The choices are {', '.join(tags)}."
        )
    files = parts(found[0])
    if missing := [name for name in files if name not in available]:
        raise SetupError(f"{where} lacks {missing[0]}, one of the model's {len(files)} parts.")
    return files


def _matching(candidates: list[str], tag: str) -> list[str]:
    """By the strictest reading that finds any: a file's name, its end, or a word in its path."""
    word = re.escape(_stem(tag))
    for pattern in (f"^{word}$", f"(^|[-._/]){word}$", f"(^|[-./]){word}[-./]"):
        if found := [name for name in candidates if re.search(pattern, _stem(name), re.IGNORECASE)]:
            return found
    return []


def _shortest_tag(name: str, candidates: list[str]) -> str:
    words = re.split(r"(?=[-./])", _stem(name))
    endings = ("".join(words[i:]).lstrip("-./") for i in reversed(range(len(words))))
    return next((tag for tag in endings if _matching(candidates, tag) == [name]), name)


def _stem(name: str) -> str:
    return match[1] if (match := _PART.fullmatch(name)) else name.removesuffix(SUFFIX)


def _base(name: str) -> str:
    return name.rpartition("/")[2]
