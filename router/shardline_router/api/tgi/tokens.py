"""The list of tokens that /tokenize and /chat_tokenize return."""

from shardline_router.chat.codec import Codec
from shardline_router.http.wire import dump


def token_list(codec: Codec, text: str, add_special_tokens: bool) -> bytes:
    """JSON, with offsets in UTF-8 bytes.

    Offsets are fetched and entries written one by one: a single call would hold the GIL throughout.
    """
    encoding = codec.encode(text, add_special_tokens, offsets=True)
    entries = []
    place = byte_place = 0  # the same point, in characters and in bytes
    for index, token_id in enumerate(encoding.ids):
        start, stop = encoding.token_to_chars(index) or (0, 0)  # None for an added special token
        if start >= place:
            byte_place += len(text[place:start].encode())
        else:
            byte_place -= len(text[start:place].encode())
        place, piece = start, text[start:stop]
        byte_stop = byte_place + len(piece.encode())
        entries.append(
            dump({"id": token_id, "text": piece, "start": byte_place, "stop": byte_stop})
        )
    return b"[%b]" % b",".join(entries)
