"""Reranking, as Text Embeddings Inference and Cohere spell it."""
