"""`sandboxctl selftest`: proof, on the daemon's own host, that its sandboxes work."""
