"""The routes of operators: probes, metrics, facts and recent requests."""
