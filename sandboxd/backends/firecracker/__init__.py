"""Jailed Firecracker microVMs, restored from a template's snapshot."""
