"""Between text and token ids: tokenising, decoding, stop strings and grammars."""
