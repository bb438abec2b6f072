"""Any decoder that transformers knows, with this server's cache, matrices and collectives."""
