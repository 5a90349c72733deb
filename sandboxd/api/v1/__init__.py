"""sandboxd's own API."""
