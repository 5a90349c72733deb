"""How fast sandboxes are recycled, against the best plain scripts. docs/performance.md has the method."""
