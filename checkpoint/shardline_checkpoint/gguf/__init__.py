"""GGUF files, presented to the rest of the server as ordinary checkpoints."""
