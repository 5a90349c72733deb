"""The host's memory: parking idle sandboxes, and what happens when it runs short."""
