"""Whether a host can run sandboxd, and what `setup` puts on it."""
