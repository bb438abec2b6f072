"""A conversation goes in, and the events of its reply come out. No dialect is known here."""
