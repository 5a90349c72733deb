"""Sandboxes before their lease and after it: restored ahead of the request, and reaped behind it."""
