"""From images' files to their embeddings."""
