"""HTTP. A dialect translates a body into a `Request`, and tokens into its own replies."""
