"""Between text and token ids: tokenizer, chat template, decoding, stop strings, grammars."""
