"""Models that take images, and the files that people send them."""
