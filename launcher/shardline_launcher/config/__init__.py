"""From flags, variables and the config file to checked settings."""
