"""Makes the guesses that a step will check, with a draft model or a multi-token head."""
