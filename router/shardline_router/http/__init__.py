"""HTTP itself, whatever the dialect: connections, bodies, keys and server-sent events."""
