"""One rank's process: it loads, warms up, and runs what the router sends."""
