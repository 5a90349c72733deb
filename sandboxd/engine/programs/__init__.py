"""Programs, each compiled and run in a sandbox of its own until the host gives it a fair result."""
