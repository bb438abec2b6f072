"""A request's lifecycle, and the loop that plans, runs and records steps."""
