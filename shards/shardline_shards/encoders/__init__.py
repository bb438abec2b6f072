"""Embedding and reranking models: one pass over each row, and no cache."""
