"""Load generation and side-by-side comparisons."""
