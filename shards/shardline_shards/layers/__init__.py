"""The parts that a decoder is made of, written in a backend's operations."""
