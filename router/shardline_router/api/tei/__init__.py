"""The routes of Text Embeddings Inference and of Cohere: reranking and classification."""
