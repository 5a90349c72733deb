"""Leased sandboxes, from the create to the exit, across restarts of the daemon."""
