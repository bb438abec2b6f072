"""A GGUF file's vocabulary, as tokenizer.json and the files beside it would spell it."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from gguf.constants import TokenType

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.gguf.model import ORIGINAL
from shardline_checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from shardline_checkpoint.options import Options

Json = dict[str, Any]

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_KEY = "tokenizer.ggml."
_SPACE = "▁"
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# A file names one end token, where generation_config.json had several. These end a turn or a text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<｜end▁of▁sentence｜>"),
)
_KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens swallow it
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(metadata: Options) -> dict[str, Json]:
    """The contents of each of TOKENIZER_FILES."""
    vocabulary = _Vocabulary(metadata)
    kinds = {"gpt2": _byte_level, "llama": _sentencepiece}
    if (kind := metadata.get(_KEY + "model", str)) not in kinds:
        reason = f"only `gpt2` (BPE) and `llama` (SentencePiece) tokenizers load. {ORIGINAL}"
        metadata.refuse(_KEY + "model", reason)
    pipeline = kinds[kind](metadata, vocabulary)
    sampling = {
        name: round(value, 6)  # float32 has no 0.6
        for key, name in _SAMPLING.items()
        if isinstance(value := metadata.raw(f"general.sampling.{key}"), int | float)
    }
    named = vocabulary.named_tokens()
    adds_start = "SpecialToken" in pipeline["post_processor"]["single"][0]
    start = named.get("bos_token") if adds_start else None
    return {
        "tokenizer.json": {"version": "1.0", **pipeline},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": _chat_template(metadata, start),
            **named,
        },
        "generation_config.json": {
            "eos_token_id": sorted(vocabulary.end_ids),
            **({"do_sample": True, **sampling} if sampling else {}),
        },
    }


class _Vocabulary:
    def __init__(self, metadata: Options) -> None:
        self._metadata = metadata
        self.tokens: list[str] = _array(metadata, "tokens", str)
        self.types: list[int] = _array(metadata, "token_type", int, len(self.tokens))
        while self.types and self.types[-1] == TokenType.UNUSED:  # they pad the embedding
            del self.types[-1], self.tokens[-1]
        # Of two tokens that are spelt alike, the first is the one that text becomes.
        self.ids: dict[str, int] = {}
        for i, token in enumerate(self.tokens):
            self.ids.setdefault(token, i)
        self.end_ids = {i for i in map(self.id_of, ("eos", "eot", "eom")) if i is not None}
        known = (self.ids[token] for token in _ENDS if token in self.ids)
        self.end_ids |= {i for i in known if self.types[i] in _ADDED}
        for i in self.end_ids:
            self.types[i] = TokenType.CONTROL

    def id_of(self, role: str) -> int | None:
        value = self._metadata.raw(f"{_KEY}{role}_token_id")
        return value if isinstance(value, int) and 0 <= value < len(self.tokens) else None

    def named_tokens(self) -> dict[str, str]:
        """Some files fill in a role that the model lacks with a plain token, such as a comma."""
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        return {
            f"{name}_token": self.tokens[i]
            for name, role in roles.items()
            if (i := self.id_of(role)) is not None and self.types[i] in _ADDED
        }

    def added_tokens(self, swallow_space: bool = False) -> list[Json]:
        return [
            {
                "id": i,
                "content": token,
                "special": self.types[i] != TokenType.USER_DEFINED,
                "rstrip": swallow_space and token not in _KEEP_SPACE_AFTER,
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for token, i in self.ids.items()
            if self.types[i] in _ADDED
        ]

    def post_processor(self, adds_start: bool) -> Json:
        def around(role: str, default: bool) -> list[int]:
            wanted = self._metadata.get(f"{_KEY}add_{role}_token", bool, default)
            return [i] if wanted and (i := self.id_of(role)) is not None else []

        def marks(ids: list[int]) -> list[Json]:
            return [{"SpecialToken": {"id": self.tokens[i], "type_id": 0}} for i in ids]

        before, after = around("bos", adds_start), around("eos", False)
        first, second = (
            [*marks(before), {"Sequence": {"id": text, "type_id": 0}}, *marks(after)]
            for text in "AB"
        )
        return {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": {
                self.tokens[i]: {"id": self.tokens[i], "ids": [i], "tokens": [self.tokens[i]]}
                for i in before + after
            },
        }


def _byte_level(metadata: Options, vocabulary: _Vocabulary) -> Json:
    if (name := metadata.get(_KEY + "pre", str, "default")) not in PRE_TOKENIZERS:
        what = "does not say how" if name == "default" else f"has `{name}` for the way that"
        raise SetupError(
            f"{metadata.where} {what} its tokenizer cuts text into words (`{_KEY}pre`). Known are "
            f"{', '.join(PRE_TOKENIZERS)}. {ORIGINAL}, or convert it again."
        )
    pre = PRE_TOKENIZERS[name]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    steps = [*splits, {**to_bytes, "use_regex": False}]
    return {
        "added_tokens": vocabulary.added_tokens(),
        "normalizer": {"type": "NFC"} if pre.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": vocabulary.post_processor(pre.adds_start),
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": pre.whole_words,
            "vocab": vocabulary.ids,
            "merges": _array(metadata, "merges", str),
        },
    }


def _sentencepiece(metadata: Options, vocabulary: _Vocabulary) -> Json:
    scores = _array(metadata, "scores", float, len(metadata.get(_KEY + "tokens", list)))
    types, ids = vocabulary.types, vocabulary.ids
    pieces = {token: scores[i] for token, i in ids.items() if types[i] == TokenType.NORMAL}
    if len(set(pieces.values())) == 1:  # converted from a tokenizer.json, which has no scores
        pieces = {token: -ids[token] for token in pieces}
    spaces = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    first_space = None
    if metadata.get(_KEY + "add_space_prefix", bool, True):
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if "[INST]" in ids:  # Mistral's templates write the space after a control token themselves
            first_space = {"replacement": _SPACE, "prepend_scheme": "first", "split": False}
        else:
            spaces.insert(0, {"type": "Prepend", "prepend": _SPACE})
    unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None
    return {
        "added_tokens": vocabulary.added_tokens(metadata.raw("general.architecture") == "phi3"),
        "normalizer": None if first_space else {"type": "Sequence", "normalizers": spaces},
        "pre_tokenizer": first_space and {"type": "Metaspace", **first_space},
        "post_processor": vocabulary.post_processor(adds_start=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": ids,
            "merges": _merges(pieces),
        },
    }


def _merges(scores: Mapping[str, float]) -> list[str]:
    """SentencePiece joins the neighbours that make the best piece, and of equals the leftmost.
    Ranks cannot say that, but it comes to the same if the pair with the longer left half wins."""
    merges = []
    pieces = sorted((piece for piece in scores if " " not in piece), key=scores.__getitem__)
    for _, equals in groupby(reversed(pieces), scores.__getitem__):
        found = [
            (cut, len(piece), f"{piece[:cut]} {piece[cut:]}")
            for piece in equals
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        merges += [merge for _, _, merge in sorted(found, reverse=True)]
    return merges


def _chat_template(metadata: Options, start: str | None) -> str | list[Json] | None:
    key = "tokenizer.chat_template"
    default, names = metadata.optional(key, str), metadata.get(f"{key}s", list, [])
    if not names:
        return default and _starting_with(start, default)
    templates = {"default": default} | {name: metadata.get(f"{key}.{name}", str) for name in names}
    return [
        {"name": name, "template": _starting_with(start, text)}
        for name, text in templates.items()
        if text
    ]


def _starting_with(start: str | None, template: str) -> str:
    """llama.cpp adds the start token to a chat as to any text, so some templates leave it out."""
    if start is None or start in template or "bos_token" in template:
        return template
    # Jinja drops the line end after a comment, and the template still begins on a line of its own.
    return "{{ bos_token }}{# add_bos_token #}\n" + template


def _array(metadata: Options, key: str, kind: type, length: int | None = None) -> list[Any]:
    """A copy. An array's items are all of one type."""
    values = metadata.get(_KEY + key, list)
    if (values and type(values[0]) is not kind) or length not in (None, len(values)):
        each = "" if length is None else f" for each of the {length} tokens"
        metadata.refuse(_KEY + key, f"it must list a {kind.__name__}{each}")
    return list(values)
