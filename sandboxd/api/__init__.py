"""The HTTP fronts. Each knows its wire format and `Sandboxes`, and holds no policy."""
