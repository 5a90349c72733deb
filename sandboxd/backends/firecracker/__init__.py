"""Jailed Firecracker microVMs, restored from a template's snapshot."""

from sandboxd.backends.firecracker.backend import FirecrackerBackend

__all__ = ["FirecrackerBackend"]
