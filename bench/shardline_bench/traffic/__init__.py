"""The load tool: prompts, the APIs that carry them, ways of sending, and what is reported."""
