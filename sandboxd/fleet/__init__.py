"""Many daemons behind one address. docs/fleet.md says how they behave."""
