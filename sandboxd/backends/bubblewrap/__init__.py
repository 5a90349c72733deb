"""Sandboxes made of namespaces, for hosts without KVM. They share the host's kernel."""

from sandboxd.backends.bubblewrap.backend import BubblewrapBackend

__all__ = ["BubblewrapBackend"]
