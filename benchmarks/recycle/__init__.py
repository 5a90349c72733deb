"""How fast sandboxes are recycled, against the best plain scripts. docs/benchmarks.md has the method."""
