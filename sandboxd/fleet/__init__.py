"""Many daemons behind one address. docs/fleet.md says how they behave."""

from sandboxd.fleet.fleet import Fleet

__all__ = ["Fleet"]
