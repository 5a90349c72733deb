"""Servers in sandboxes, reached over HTTP."""
