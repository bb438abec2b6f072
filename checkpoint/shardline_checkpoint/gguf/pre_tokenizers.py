"""The rest of a byte-level BPE tokenizer, of which a GGUF file records only a name."""

from dataclasses import dataclass

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges
    adds_start: bool = False  # unless the file says
    composes: bool = False  # NFC


_KINDS = {
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
        (_by_words(_DIGITS),), whole_words=True, adds_start=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_by_words(_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_by_words(_DIGIT),), composes=True),
    ("tekken",): PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_start=True),
    ("gpt-4o",): PreTokenizer((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    ("deepseek-coder",): PreTokenizer(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names}
