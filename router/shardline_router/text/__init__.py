"""Between text and token ids: tokenising, chat templates, decoding, stop strings and grammars."""
