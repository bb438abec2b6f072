"""One decoder, and a short spec and weight map for each family."""
