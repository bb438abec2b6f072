"""The bytes that each token stands for, which make decoding a table look-up."""

import re
from typing import NamedTuple

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Piece(NamedTuple):
    data: bytes
    text: str | None  # None if `data` is not whole characters
    special: bool


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + place): byte for place, byte in enumerate(hidden)
    }


class Vocabulary(dict[int, Piece]):
    """Maps an id to its piece in the middle of a text. Entries are made on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.ordinary_texts: dict[int, str] = {}  # of the entries that are not special
        self._tokenizer = tokenizer
        self._alphabet = _byte_level_alphabet()
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = frozenset(id for id, token in added.items() if token.special)
        # Decoders treat the start of a text differently, so a token is decoded behind another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_length = len(self._decode(self._anchor))

    def __missing__(self, token_id: int) -> Piece:
        text = self._decode([*self._anchor, token_id])[self._anchor_length :]
        special = token_id in self._special_ids
        data = self._raw_bytes(token_id) if "\ufffd" in text else None
        piece = Piece(text.encode(), text, special) if data is None else Piece(data, None, special)
        self[token_id] = piece
        if piece.text and not special:
            self.ordinary_texts[token_id] = piece.text
        return piece

    def opening(self, token_id: int) -> Piece:
        """The piece at the start of a text, where SentencePiece drops a leading space."""
        piece = self[token_id]
        if piece.text is None:
            return piece
        text = self._decode([token_id])
        return Piece(text.encode(), text, piece.special)

    def label(self, token_id: int) -> str:
        """A token on its own. Parts of characters are spelt out, so that they stay distinct."""
        data, text, _ = self[token_id]
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data) if text is None else text

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _raw_bytes(self, token_id: int) -> bytes | None:
        spelling = self._tokenizer.id_to_token(token_id) or ""
        if match := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        if all(letter in self._alphabet for letter in spelling):
            return bytes(self._alphabet[letter] for letter in spelling)
        return None  # the token really is U+FFFD
