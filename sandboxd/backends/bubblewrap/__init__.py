"""Sandboxes made of namespaces, for hosts without KVM. They share the host's kernel."""
