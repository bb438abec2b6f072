"""The links to the ranks."""
