"""A short spec and weight map for each family that the native decoder runs."""
